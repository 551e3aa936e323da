#include "experts/upload.h"

#include "experts/sizes.h"

#include <stdlib.h>

#define BOUNCE_BYTES (64 * MR_MIB)
enum { BOUNCE_EXPERTS = 256 };

/* Experts that are not pinned pass through two pinned buffers in turn. */
struct mr_uploader {
    const mr_weights *weights;
    mr_device *device;
    mr_store *store;
    uint8_t *bounce;
    uint64_t bounce_bytes; /* of each */
    mr_event *emptied[2];
    uint32_t turn;
};

/* Neighbours at both ends, which one copy call can move. */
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
    return 2 * MR_MAX(largest, MR_MIN(BOUNCE_BYTES, largest * weights->dims.experts / 4));
}

moraine_status mr_uploader_new(const mr_weights *weights, mr_device *device, mr_store *store,
                               mr_uploader **feeder, moraine_error *error) {
    void *bounce = NULL;
    uint64_t bytes = mr_uploader_measure(weights);
    MR_TRY(mr_device_alloc_host(device, bytes, "copying experts", &bounce, &(mr_address){0}, error));
    *feeder = malloc(sizeof **feeder);
    if (!*feeder) {
        mr_device_free_host(device, bounce);
        return mr_fail_memory(error, "copying experts");
    }
    **feeder = (mr_uploader){weights, device,    store,
                             bounce,  bytes / 2, {mr_event_new(device, false), mr_event_new(device, false)},
                             0};
    return MORAINE_OK;
}

void mr_uploader_free(mr_uploader *feeder) {
    if (feeder)
        mr_device_free_host(feeder->device, feeder->bounce);
    free(feeder);
}

static moraine_status bounce(mr_uploader *feeder, mr_stream *stream, mr_read *reads, const mr_address *to,
                             uint32_t count, moraine_error *error) {
    if (!count)
        return MORAINE_OK;
    feeder->turn ^= 1;
    uint8_t *buffer = feeder->bounce + feeder->turn * feeder->bounce_bytes;
    mr_event_sync(feeder->emptied[feeder->turn]);
    for (uint32_t i = 0; i < count; buffer += mr_bytes_of_expert(feeder->weights, reads[i++].expert))
        reads[i].to = buffer;
    MR_TRY(mr_store_read(feeder->store, reads, count, error));
    run r = {0};
    for (uint32_t i = 0; i < count; i++)
        extend(&r, stream,
               (run){to[i], reads[i].to, mr_bytes_of_expert(feeder->weights, reads[i].expert), 0});
    flush(&r, stream);
    mr_event_record(feeder->emptied[feeder->turn], stream);
    return MORAINE_OK;
}

moraine_status mr_uploader_send(mr_uploader *feeder, mr_stream *stream, const mr_upload *deliveries,
                                uint32_t count, moraine_error *error) {
    mr_read reads[BOUNCE_EXPERTS];
    uint32_t waiting = 0;
    mr_address to[BOUNCE_EXPERTS];
    uint64_t waiting_bytes = 0;
    run r = {0};
    for (const mr_upload *delivery = deliveries; delivery < deliveries + count; delivery++) {
        const mr_ram_slot *home = mr_store_host_copy(feeder->store, delivery->expert);
        uint64_t bytes = mr_bytes_of_expert(feeder->weights, delivery->expert);
        if (home->mapped) {
            extend(&r, stream, (run){delivery->to, home->ram, bytes, home->region});
            continue;
        }
        if (waiting == BOUNCE_EXPERTS || waiting_bytes + bytes > feeder->bounce_bytes) {
            MR_TRY(bounce(feeder, stream, reads, to, waiting, error));
            waiting = 0;
            waiting_bytes = 0;
        }
        reads[waiting] = (mr_read){.expert = delivery->expert, .from = home->ram};
        to[waiting++] = delivery->to;
        waiting_bytes += bytes;
    }
    flush(&r, stream);
    return bounce(feeder, stream, reads, to, waiting, error);
}
