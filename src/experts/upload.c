/* A pinned expert is copied directly, and adjacent ones in one call. The others go through two pinned staging
 * buffers in turn.
 *
 * cuMemcpyBatchAsync would make a short prefill 3% faster on an H100, but is reported to hang on sm_120
 * (vllm-project/vllm#49276) and to fault under WSL2 (sgl-project/sglang#40232). */
#include "experts/upload.h"

#include "experts/sizes.h"

#include <stdlib.h>

#define STAGING_BYTES (64 * MR_MIB)
enum { STAGING_EXPERTS = 256 };

struct mr_uploader {
    const mr_weights *weights;
    mr_device *device;
    mr_store *store;
    uint8_t *staging;
    uint64_t staging_bytes; /* of each */
    mr_event *uploaded[2];
    uint32_t turn;
};

/* Experts that are adjacent both in RAM and in VRAM. */
typedef struct run {
    mr_address to;
    const uint8_t *from;
    uint64_t bytes;
    uint32_t region;
} run;

static void flush(run *r, mr_stream *stream) {
    if (r->bytes)
        mr_stream_upload(stream, r->to, r->from, r->bytes);
    r->bytes = 0;
}

static void extend(run *r, mr_stream *stream, run next) {
    if (r->bytes && next.to == r->to + r->bytes && next.from == r->from + r->bytes &&
        next.region == r->region) {
        r->bytes += next.bytes;
        return;
    }
    flush(r, stream);
    *r = next;
}

uint64_t mr_uploader_measure(const mr_weights *weights) {
    uint64_t largest = mr_largest_expert(weights);
    return 2 * MR_MAX(largest, MR_MIN(STAGING_BYTES, largest * weights->dims.experts / 4));
}

moraine_status mr_uploader_new(const mr_weights *weights, mr_device *device, mr_store *store,
                               mr_uploader **uploader, moraine_error *error) {
    void *staging = NULL;
    uint64_t bytes = mr_uploader_measure(weights);
    MR_TRY(mr_device_alloc_host(device, bytes, "copying experts", &staging, &(mr_address){0}, error));
    *uploader = malloc(sizeof **uploader);
    if (!*uploader) {
        mr_device_free_host(device, staging);
        return mr_fail_memory(error, "copying experts");
    }
    **uploader = (mr_uploader){weights, device,    store,
                               staging, bytes / 2, {mr_event_new(device, false), mr_event_new(device, false)},
                               0};
    return MORAINE_OK;
}

void mr_uploader_free(mr_uploader *uploader) {
    if (uploader)
        mr_device_free_host(uploader->device, uploader->staging);
    free(uploader);
}

static moraine_status upload_staged(mr_uploader *uploader, mr_stream *stream, mr_read *reads,
                                    const mr_address *to, uint32_t count, moraine_error *error) {
    if (!count)
        return MORAINE_OK;
    uploader->turn ^= 1;
    uint8_t *buffer = uploader->staging + uploader->turn * uploader->staging_bytes;
    mr_event_sync(uploader->uploaded[uploader->turn]);
    for (uint32_t i = 0; i < count; buffer += mr_bytes_of_expert(uploader->weights, reads[i++].expert))
        reads[i].to = buffer;
    MR_TRY(mr_store_read(uploader->store, reads, count, error));
    run r = {0};
    for (uint32_t i = 0; i < count; i++)
        extend(&r, stream,
               (run){to[i], reads[i].to, mr_bytes_of_expert(uploader->weights, reads[i].expert), 0});
    flush(&r, stream);
    mr_event_record(uploader->uploaded[uploader->turn], stream);
    return MORAINE_OK;
}

moraine_status mr_uploader_send(mr_uploader *uploader, mr_stream *stream, const mr_upload *uploads,
                                uint32_t count, moraine_error *error) {
    mr_read reads[STAGING_EXPERTS];
    uint32_t waiting = 0;
    mr_address to[STAGING_EXPERTS];
    uint64_t waiting_bytes = 0;
    run r = {0};
    for (const mr_upload *upload = uploads; upload < uploads + count; upload++) {
        const mr_ram_slot *host_copy = mr_store_host_copy(uploader->store, upload->expert);
        uint64_t bytes = mr_bytes_of_expert(uploader->weights, upload->expert);
        if (host_copy->mapped) {
            extend(&r, stream, (run){upload->to, host_copy->ram, bytes, host_copy->region});
            continue;
        }
        if (waiting == STAGING_EXPERTS || waiting_bytes + bytes > uploader->staging_bytes) {
            MR_TRY(upload_staged(uploader, stream, reads, to, waiting, error));
            waiting = 0;
            waiting_bytes = 0;
        }
        reads[waiting] = (mr_read){.expert = upload->expert, .from = host_copy->ram};
        to[waiting++] = upload->to;
        waiting_bytes += bytes;
    }
    flush(&r, stream);
    return upload_staged(uploader, stream, reads, to, waiting, error);
}
