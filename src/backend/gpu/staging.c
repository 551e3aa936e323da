/* Copies between VRAM and ordinary RAM or a file. They pass through two pinned ferries in turn, so that the
 * pool's threads copy one while the other crosses PCIe. */
#include "backend/gpu/pass.h"

#include <stdatomic.h>
#include <string.h>

enum { SHARE = 256 << 10 }; /* bytes that a thread copies at a time */

typedef struct copying {
    uint8_t *to;
    const uint8_t *from;
    uint64_t bytes;
    const mr_file *file; /* which maps `from`, or NULL */
    atomic_bool failed;
    moraine_error failure;
} copying;

static void copy_share(void *context, uint32_t item, uint32_t thread) {
    (void)thread;
    copying *c = context;
    const uint64_t start = (uint64_t)item * SHARE, bytes = MR_MIN(SHARE, c->bytes - start);
    moraine_error error;
    if (!c->file)
        memcpy(c->to + start, c->from + start, bytes);
    else if (mr_file_read(c->file, c->from + start, bytes, c->to + start, &error) != MORAINE_OK &&
             !atomic_exchange(&c->failed, true))
        c->failure = error;
}

void mr_staging_memcpy(mr_gpu *gpu, void *to, const void *from, uint64_t bytes) {
    mr_thread_pool_run(gpu->threads, mr_blocks(bytes, SHARE), copy_share,
                       &(copying){.to = to, .from = from, .bytes = bytes});
}

static uint8_t *ferry(const mr_gpu *gpu, uint64_t trip) {
    return mr_host(gpu, gpu->host_layout.staging + trip % 2 * gpu->host_layout.staging_bytes);
}

void mr_staging_download(mr_gpu *gpu, void *to, mr_address from, uint64_t bytes) {
    const uint64_t load = gpu->host_layout.staging_bytes, trips = mr_divide_up(bytes, load);
    for (uint64_t trip = 0; trip <= trips; trip++) {
        if (trip < trips) {
            mr_stream_download(gpu->stream, ferry(gpu, trip), from + trip * load,
                               MR_MIN(load, bytes - trip * load));
            mr_event_record(gpu->ferried[trip % 2], gpu->stream);
        }
        if (trip > 0) {
            const uint64_t start = (trip - 1) * load;
            mr_event_sync(gpu->ferried[(trip - 1) % 2]);
            mr_staging_memcpy(gpu, (uint8_t *)to + start, ferry(gpu, trip - 1), MR_MIN(load, bytes - start));
        }
    }
}

moraine_status mr_staging_upload_file(mr_gpu *gpu, mr_address to, const mr_file *file, const void *from,
                                      uint64_t bytes, moraine_error *error) {
    const uint64_t load = gpu->host_layout.staging_bytes;
    for (uint64_t start = 0; start < bytes; start += load) {
        const uint64_t trip = gpu->uploads++;
        copying c = {ferry(gpu, trip), (const uint8_t *)from + start, MR_MIN(load, bytes - start),
                     .file = file};
        mr_event_sync(gpu->ferried[trip % 2]);
        mr_thread_pool_run(gpu->threads, mr_blocks(c.bytes, SHARE), copy_share, &c);
        if (c.failed)
            return mr_fail(error, c.failure.status, "%s", c.failure.message);
        mr_stream_upload(gpu->stream, to + start, c.to, c.bytes);
        mr_event_record(gpu->ferried[trip % 2], gpu->stream);
    }
    return MORAINE_OK;
}

void mr_staging_upload(mr_gpu *gpu, mr_address to, const void *from, uint64_t bytes) {
    mr_staging_upload_file(gpu, to, NULL, from, bytes, NULL);
}
