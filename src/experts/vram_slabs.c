/* The VRAM of the expert cache. The part that sequences and workspaces may need is one allocation, the back
 * end's pool, because prefill needs a large contiguous workspace. The rest is slabs, which hold only experts,
 * so that each can be returned to the driver by itself.
 *
 * All are ordinary allocations. Mapping virtual memory piece by piece would make ROCm hold a file descriptor
 * for each piece, beyond the usual `ulimit -n` of 1024. */
#include "base/callbacks.h"
#include "experts/internal.h"

#include <stdlib.h>

#define GRANULE (2 * MR_MIB) /* in which drivers hand out VRAM */
enum {
    MARGIN = 256, /* readable before and after a slab's experts */
    FILL_STEP = 256,
};

static void reverse(uint32_t *ids, uint32_t count) {
    for (uint32_t low = 0, high = count; low + 1 < high; low++, high--) {
        uint32_t id = ids[low];
        ids[low] = ids[high - 1];
        ids[high - 1] = id;
    }
}

/* Adds slots for the next experts of `order` while they fit `room`, or until they pass `enough`. Returns
 * their bytes. */
static uint64_t add_slots(mr_experts *e, const uint32_t *order, uint32_t max_slots, uint64_t room,
                          uint64_t enough) {
    mr_vram_cache *cache = &e->vram;
    uint64_t taken = 0;
    for (uint32_t at = cache->slot_count; at < max_slots && taken <= enough; at = ++cache->slot_count) {
        const uint32_t bytes = mr_bytes_of_expert(e->weights, order[at]);
        if (taken + bytes > room)
            break;
        cache->slots[at] = (mr_vram_slot){.bytes = bytes, .expert = MR_NO_EXPERT, .locked = true};
        cache->swaps[at] = (mr_swap){at, order[at]};
        taken += bytes;
    }
    return taken;
}

/* A plan that keeps every expert in VRAM has no room for prefill's ring of buffers, which is needed once a
 * slab has been freed. So that many bytes of experts lie at the bottom of the pool, where no other block
 * reaches. */
static uint64_t room_of_slabs(const mr_experts *e, const mr_experts_config *config) {
    const bool all_stay = !e->in_place && config->vram_experts_only >= mr_all_expert_bytes(e->weights);
    const uint64_t ring = all_stay ? mr_prefill_stream_measure(e->weights, config->max_rows) : 0;
    return config->vram_experts_only - MR_MIN(ring, config->vram_experts_only);
}

moraine_status mr_vram_cache_plan(mr_experts *e, const mr_experts_config *config, uint32_t *order,
                                  moraine_error *error) {
    mr_vram_cache *cache = &e->vram;
    const uint32_t total = mr_expert_total(e->weights), max_slots = MR_MIN(config->max_cached, total);
    cache->slots = calloc(total + 1, sizeof *cache->slots);
    cache->resident = calloc(total + 1, sizeof *cache->resident);
    cache->swaps = calloc(total + 1, sizeof *cache->swaps);
    cache->pending = calloc(total + 1, sizeof *cache->pending);
    cache->uploads = calloc(total + 1, sizeof *cache->uploads);
    cache->copied = mr_event_new(e->device, false);
    if (!cache->slots || !cache->resident || !cache->swaps || !cache->pending || !cache->uploads)
        return mr_fail_memory(error, "the expert cache");

    const uint64_t room = room_of_slabs(e, config);
    uint64_t in_slabs = 0;
    for (mr_slab *slab = cache->slabs; slab < cache->slabs + MR_SLABS; slab++) {
        slab->first_slot = cache->slot_count;
        slab->bytes = add_slots(e, order, max_slots, room - in_slabs, room / MR_SLABS);
        slab->end_slot = cache->slot_count;
        in_slabs += slab->bytes;
        cache->slab_count += slab->bytes > 0;
    }
    cache->first_in_pool = cache->usable = cache->slot_count;
    e->pool_bytes = config->vram_pool - in_slabs;
    if (!e->in_place) /* where an expert in the pool would be a second copy, and no faster */
        add_slots(e, order, max_slots, e->pool_bytes, UINT64_MAX);
    reverse(order, total);
    reverse(order, total - cache->slot_count);
    return MORAINE_OK;
}

static void place_slots(mr_vram_cache *cache, uint32_t first, uint32_t end, mr_address address) {
    for (mr_vram_slot *slot = cache->slots + first; slot < cache->slots + end; address += slot++->bytes) {
        slot->address = address;
        slot->locked = false;
    }
}

static moraine_status alloc_slab(mr_experts *e, moraine_error *error) {
    mr_slab *slab = &e->vram.slabs[e->vram.slabs_held];
    MR_TRY(
        mr_device_alloc(e->device, MARGIN + slab->bytes + MARGIN, "the expert cache", &slab->address, error));
    place_slots(&e->vram, slab->first_slot, slab->end_slot, slab->address + MARGIN);
    e->vram.slabs_held++;
    return MORAINE_OK;
}

/* The last slots are left out if the driver has taken more than was planned, or other programs have since. */
static moraine_status alloc_slabs(mr_experts *e, const mr_experts_config *config, moraine_error *error) {
    mr_vram_cache *cache = &e->vram;
    const uint64_t used = mr_device_vram_used(e->device);
    const int64_t reported = mr_device_vram_available(e->device);
    const uint64_t allowed = config->vram_limit - MR_MIN(used, config->vram_limit);
    const uint64_t available = (uint64_t)MR_MAX(reported, 0), usable = MR_MIN(allowed, available);
    uint64_t room = usable - MR_MIN(MR_DRIVER_GROWTH, usable), lost = 0;
    for (mr_slab *slab = cache->slabs; slab < cache->slabs + cache->slab_count; slab++) {
        while (slab->bytes && mr_round_up(MARGIN + slab->bytes + MARGIN, GRANULE) > room) {
            lost += cache->slots[--slab->end_slot].bytes;
            slab->bytes -= cache->slots[slab->end_slot].bytes;
        }
        if (!slab->bytes)
            room = 0;
        if (!room)
            continue;
        MR_TRY(alloc_slab(e, error));
        room -= mr_round_up(MARGIN + slab->bytes + MARGIN, GRANULE);
    }
    cache->slab_count = cache->slabs_held;
    if (lost && available < allowed)
        mr_notice(config->callbacks,
                  "other programs have taken VRAM during the loading, so the cache of experts is %.0f MiB "
                  "smaller until the next start",
                  (double)lost / MR_MIB);
    return MORAINE_OK;
}

moraine_status mr_vram_cache_fill(mr_experts *e, const mr_experts_config *config, moraine_error *error) {
    mr_vram_cache *cache = &e->vram;
    MR_TRY(mr_gpu_create_pool(e->gpu, e->pool_bytes, config->vram_limit, error));
    MR_TRY(alloc_slabs(e, config, error));
    e->pool = mr_gpu_pool(e->gpu, &e->pool_bytes);
    place_slots(cache, cache->first_in_pool, cache->slot_count, e->pool);
    mr_vram_cache_set_pool_limit(e, e->pool_bytes);
    cache->slot_count = cache->usable;

    uint32_t count = 0;
    uint64_t done = 0, total = 0;
    for (const mr_swap *swap = cache->swaps; swap < cache->swaps + cache->slot_count; swap++) {
        const mr_vram_slot *slot = &cache->slots[swap->slot];
        if (slot->locked)
            continue;
        cache->pending[count] = (mr_pending_swap){.slot = swap->slot, .expert = swap->expert};
        cache->uploads[count++] = (mr_upload){swap->expert, slot->address};
        total += slot->bytes;
    }
    for (uint32_t first = 0; first < count; first += FILL_STEP) {
        const uint32_t step = MR_MIN(FILL_STEP, count - first);
        MR_TRY(mr_uploader_send(e->uploader, e->copies, cache->uploads + first, step, error));
        for (uint32_t i = first; i < first + step; i++)
            done += cache->slots[cache->pending[i].slot].bytes;
        MR_TRY(mr_progress(config->callbacks, "experts to VRAM", done, total, error));
    }
    cache->pending_count = count;
    mr_event_record(cache->copied, e->copies);
    mr_vram_cache_collect(e, true);
    return mr_device_check(e->device, error);
}

void mr_vram_cache_free(mr_experts *e) {
    mr_vram_cache *cache = &e->vram;
    for (uint32_t i = 0; i < cache->slabs_held; i++)
        mr_device_free(e->device, cache->slabs[i].address);
    free(cache->slots);
    free(cache->resident);
    free(cache->swaps);
    free(cache->pending);
    free(cache->uploads);
}

int64_t mr_experts_yield_vram(mr_experts *e, int64_t bytes) {
    mr_vram_cache *cache = &e->vram;
    int64_t shrunk = 0;
    while (bytes > 0 && shrunk < bytes && cache->slabs_held) {
        mr_slab *slab = &cache->slabs[--cache->slabs_held];
        mr_vram_cache_evict(e, slab->first_slot, slab->end_slot);
        for (uint32_t i = slab->first_slot; i < slab->end_slot; i++)
            cache->slots[i].locked = true;
        mr_device_free(e->device, slab->address);
        slab->address = 0;
        shrunk += (int64_t)slab->bytes;
    }
    while (bytes < 0 && cache->slabs_held < cache->slab_count) {
        const int64_t size = (int64_t)cache->slabs[cache->slabs_held].bytes;
        if (shrunk - size < bytes || alloc_slab(e, NULL) != MORAINE_OK)
            break;
        shrunk -= size;
    }
    return shrunk;
}
