/* Copies experts from their homes into VRAM. */
#ifndef MR_EXPERTS_UPLOAD_H
#define MR_EXPERTS_UPLOAD_H

#include "experts/ram_store.h"

typedef struct mr_uploader mr_uploader;

typedef struct mr_upload {
    uint32_t expert;
    mr_address to;
} mr_upload;

/* The RAM that a feeder takes. */
uint64_t mr_uploader_measure(const mr_weights *weights);
moraine_status mr_uploader_new(const mr_weights *weights, mr_device *device, mr_store *store,
                               mr_uploader **feeder, moraine_error *error);
/* The streams that it was given must be idle. */
void mr_uploader_free(mr_uploader *feeder);
/* Queues the copies on `stream`. Only experts that are not pinned keep the caller waiting, to be read. */
moraine_status mr_uploader_send(mr_uploader *feeder, mr_stream *stream, const mr_upload *deliveries,
                                uint32_t count, moraine_error *error);

#endif
