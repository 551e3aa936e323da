/* Copies between VRAM and pageable RAM or a file, double-buffered through pinned staging buffers: the CPU's
 * threads copy one buffer while the other crosses PCIe. Every call is done with the caller's RAM when it
 * returns. */
#ifndef MR_BACKEND_GPU_STAGING_H
#define MR_BACKEND_GPU_STAGING_H

#include "base/os.h"
#include "base/thread_pool.h"
#include "device/device.h"

typedef struct mr_staging {
    mr_stream *stream;
    mr_thread_pool *threads;
    uint8_t *buffers; /* pinned: [2][buffer_bytes] */
    uint64_t buffer_bytes;
    mr_event *copied[2]; /* the latest transfer from or to each buffer */
    uint32_t uploads;    /* so far; they alternate between the buffers */
} mr_staging;

void mr_staging_download(mr_staging *staging, void *to, mr_address from, uint64_t bytes);
void mr_staging_upload(mr_staging *staging, mr_address to, const void *from, uint64_t bytes);
/* `from` lies in the mapping of `file`, which is read without page faults. NULL stands for plain RAM. */
moraine_status mr_staging_upload_file(mr_staging *staging, mr_address to, const mr_file *file,
                                      const void *from, uint64_t bytes, moraine_error *error);
/* From RAM to RAM, on all threads. */
void mr_staging_memcpy(mr_staging *staging, void *to, const void *from, uint64_t bytes);

#endif
