/* Host-to-device copies of experts, from RAM or from the files. */
#ifndef MR_EXPERTS_UPLOAD_H
#define MR_EXPERTS_UPLOAD_H

#include "experts/ram_store.h"

typedef struct mr_uploader mr_uploader;

typedef struct mr_upload {
    uint32_t expert;
    mr_address to;
} mr_upload;

/* The RAM that an uploader takes. */
uint64_t mr_uploader_measure(const mr_weights *weights);
moraine_status mr_uploader_new(const mr_weights *weights, mr_device *device, mr_store *store,
                               mr_uploader **uploader, moraine_error *error);
/* The streams that it was given must be idle. */
void mr_uploader_free(mr_uploader *uploader);
/* Queues the copies on `stream`. The caller waits only while experts that are not pinned are read. */
moraine_status mr_uploader_send(mr_uploader *uploader, mr_stream *stream, const mr_upload *uploads,
                                uint32_t count, moraine_error *error);

#endif
