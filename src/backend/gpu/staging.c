/* Double-buffered transfers, and the parallel copy that fills or drains a staging buffer. */
#include "backend/gpu/staging.h"

#include "base/numbers.h"

#include <stdatomic.h>
#include <string.h>

enum { TASK_BYTES = 256 << 10 }; /* bytes that a thread copies at a time */

typedef struct copy_job {
    uint8_t *to;
    const uint8_t *from;
    uint64_t bytes;
    const mr_file *file; /* which maps `from`, or NULL */
    atomic_bool failed;
    moraine_error failure;
} copy_job;

static void copy_task(void *context, uint32_t item, uint32_t thread) {
    (void)thread;
    copy_job *c = context;
    const uint64_t start = (uint64_t)item * TASK_BYTES, bytes = MR_MIN(TASK_BYTES, c->bytes - start);
    moraine_error error;
    if (!c->file)
        memcpy(c->to + start, c->from + start, bytes);
    else if (mr_file_read(c->file, c->from + start, bytes, c->to + start, &error) != MORAINE_OK &&
             !atomic_exchange(&c->failed, true))
        c->failure = error;
}

void mr_staging_memcpy(mr_staging *staging, void *to, const void *from, uint64_t bytes) {
    mr_thread_pool_run(staging->threads, (uint32_t)mr_divide_up(bytes, TASK_BYTES), copy_task,
                       &(copy_job){.to = to, .from = from, .bytes = bytes});
}

static uint8_t *buffer_for(const mr_staging *staging, uint64_t chunk) {
    return staging->buffers + chunk % 2 * staging->buffer_bytes;
}

void mr_staging_download(mr_staging *staging, void *to, mr_address from, uint64_t bytes) {
    const uint64_t chunk_bytes = staging->buffer_bytes, chunks = mr_divide_up(bytes, chunk_bytes);
    for (uint64_t chunk = 0; chunk <= chunks; chunk++) {
        if (chunk < chunks) {
            mr_stream_download(staging->stream, buffer_for(staging, chunk), from + chunk * chunk_bytes,
                               MR_MIN(chunk_bytes, bytes - chunk * chunk_bytes));
            mr_event_record(staging->copied[chunk % 2], staging->stream);
        }
        if (chunk > 0) {
            const uint64_t start = (chunk - 1) * chunk_bytes;
            mr_event_sync(staging->copied[(chunk - 1) % 2]);
            mr_staging_memcpy(staging, (uint8_t *)to + start, buffer_for(staging, chunk - 1),
                              MR_MIN(chunk_bytes, bytes - start));
        }
    }
}

moraine_status mr_staging_upload_file(mr_staging *staging, mr_address to, const mr_file *file,
                                      const void *from, uint64_t bytes, moraine_error *error) {
    const uint64_t chunk_bytes = staging->buffer_bytes;
    for (uint64_t start = 0; start < bytes; start += chunk_bytes) {
        const uint64_t chunk = staging->uploads++;
        copy_job c = {buffer_for(staging, chunk), (const uint8_t *)from + start,
                      MR_MIN(chunk_bytes, bytes - start), .file = file};
        mr_event_sync(staging->copied[chunk % 2]);
        mr_thread_pool_run(staging->threads, (uint32_t)mr_divide_up(c.bytes, TASK_BYTES), copy_task, &c);
        if (c.failed)
            return mr_fail(error, c.failure.status, "%s", c.failure.message);
        mr_stream_upload(staging->stream, to + start, c.to, c.bytes);
        mr_event_record(staging->copied[chunk % 2], staging->stream);
    }
    return MORAINE_OK;
}

void mr_staging_upload(mr_staging *staging, mr_address to, const void *from, uint64_t bytes) {
    mr_staging_upload_file(staging, to, NULL, from, bytes, NULL);
}
