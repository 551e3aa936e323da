/* The expert cache. Residency changes only between passes: a victim is a miss from the next pass on, and its
 * successor a hit from the first pass after its copy has landed. */
#include "base/callbacks.h"
#include "experts/parts.h"

#include <stdlib.h>

enum {
    BUSY_INTERVAL = 4, /* passes between rounds of swaps while they find much to do, */
    CALM_INTERVAL = 16,
    BUSY_SWAPS = 8, /* which is this many */
    FILL_STEP = 256,
};
#define LINK_SHARE 0.5            /* of the time, that swaps may have the link */
#define READ_BUDGET (24 * MR_MIB) /* a round, where a swap may mean reading a disk while the pass waits */

static void publish(mr_experts *e, uint32_t expert) {
    mr_address resident = e->cache.resident[expert], mapped = mr_store_home(e->store, expert)->mapped;
    mr_gpu_set_expert(e->gpu, expert,
                      resident ? resident + MR_K_IN_VRAM
                      : mapped ? mapped + MR_K_IN_RAM
                               : MR_K_CPU_ONLY);
}

static void set_resident(mr_experts *e, uint32_t expert, mr_address address) {
    mr_cache *cache = &e->cache;
    uint32_t change = address ? 1 : UINT32_MAX;
    uint64_t bytes = mr_bytes_of_expert(e->weights, expert);
    cache->resident[expert] = address;
    cache->resident_count += change;
    cache->resident_bytes += address ? bytes : -bytes;
    if (!mr_store_home(e->store, expert)->ram)
        cache->on_disk -= change;
    publish(e, expert);
}

static void evict(mr_experts *e, mr_slot *slot) {
    if (slot->expert != MR_NO_EXPERT)
        set_resident(e, slot->expert, 0);
    slot->expert = MR_NO_EXPERT;
    slot->locked = false;
}

static void reverse(uint32_t *ids, uint32_t count) {
    for (uint32_t low = 0, high = count; low + 1 < high; low++, high--) {
        uint32_t id = ids[low];
        ids[low] = ids[high - 1];
        ids[high - 1] = id;
    }
}

moraine_status mr_cache_plan(mr_experts *e, uint64_t pool_bytes, uint32_t max_cached, uint32_t *order,
                             moraine_error *error) {
    mr_cache *cache = &e->cache;
    const uint32_t total = mr_expert_total(e->weights);
    cache->slots = calloc(total, sizeof *cache->slots);
    cache->resident = calloc(total, sizeof *cache->resident);
    cache->swaps = calloc(total, sizeof *cache->swaps);
    cache->deliveries = calloc(total, sizeof *cache->deliveries);
    cache->landed = mr_event_new(e->device, false);
    if (!cache->slots || !cache->resident || !cache->swaps || !cache->deliveries)
        return mr_fail_memory(error, "the expert cache");

    uint64_t offset = 0;
    uint32_t count = 0;
    for (; count < MR_MIN(max_cached, total); count++) {
        uint32_t bytes = mr_bytes_of_expert(e->weights, order[count]);
        if (offset + bytes > pool_bytes)
            break;
        cache->slots[count] = (mr_slot){.offset = offset, .bytes = bytes, .expert = MR_NO_EXPERT};
        cache->swaps[count] = (mr_swap){count, order[count]};
        offset += bytes;
    }
    cache->slot_count = cache->usable = count;
    reverse(order, total);
    reverse(order, total - count);
    return MORAINE_OK;
}

/* Starts `count` swaps, which stand at the start of the list. */
static moraine_status start_swaps(mr_experts *e, uint32_t count, moraine_error *error) {
    mr_cache *cache = &e->cache;
    for (uint32_t i = 0; i < count; i++) {
        mr_slot *slot = &cache->slots[cache->swaps[i].slot];
        evict(e, slot);
        cache->deliveries[i] = (mr_delivery){cache->swaps[i].expert, e->pool + slot->offset};
    }
    moraine_status status = mr_feeder_send(e->feeder, e->copies, cache->deliveries, count, error);
    if (status != MORAINE_OK) {
        mr_stream_sync(e->copies); /* the slots stay empty, and may be lent at once */
        return status;
    }
    cache->swap_count = count;
    mr_event_record(cache->landed, e->copies);
    return MORAINE_OK;
}

void mr_cache_collect(mr_experts *e, bool wait) {
    mr_cache *cache = &e->cache;
    if (!cache->swap_count || (!wait && !mr_event_done(cache->landed)))
        return;
    mr_event_sync(cache->landed);
    for (uint32_t i = 0; i < cache->swap_count; i++) {
        cache->slots[cache->swaps[i].slot].expert = cache->swaps[i].expert;
        set_resident(e, cache->swaps[i].expert, cache->deliveries[i].to);
    }
    cache->swap_count = 0;
}

moraine_status mr_cache_fill(mr_experts *e, const moraine_options *callbacks, moraine_error *error) {
    mr_cache *cache = &e->cache;
    for (uint32_t expert = 0; expert < mr_expert_total(e->weights); expert++) {
        cache->on_disk += !mr_store_home(e->store, expert)->ram;
        publish(e, expert);
    }
    uint64_t pool_bytes = 0;
    e->pool = mr_gpu_pool(e->gpu, &pool_bytes);
    mr_cache_lend(e, pool_bytes);
    const uint32_t count = cache->slot_count = cache->usable;
    for (uint32_t i = 0; i < count; i++)
        cache->deliveries[i] = (mr_delivery){cache->swaps[i].expert, e->pool + cache->slots[i].offset};
    for (uint32_t done = 0; done < count; done += FILL_STEP) {
        uint32_t step = MR_MIN(FILL_STEP, count - done);
        MR_TRY(mr_feeder_send(e->feeder, e->copies, cache->deliveries + done, step, error));
        const mr_slot *reached = &cache->slots[done + step - 1], *last = &cache->slots[count - 1];
        MR_TRY(mr_progress(callbacks, "experts to VRAM", reached->offset + reached->bytes,
                           last->offset + last->bytes, error));
    }
    cache->swap_count = count;
    mr_event_record(cache->landed, e->copies);
    mr_cache_collect(e, true);

    /* Where VRAM and RAM only hold all experts between them, no swap is worth sending one to the disk. */
    for (mr_slot *slot = cache->slots; !cache->on_disk && slot < cache->slots + count; slot++)
        slot->locked = !mr_store_home(e->store, slot->expert)->ram;
    return mr_device_check(e->device, error);
}

void mr_cache_free(mr_cache *cache) {
    free(cache->slots);
    free(cache->resident);
    free(cache->swaps);
    free(cache->deliveries);
}

static bool is_being_filled(const mr_cache *cache, uint32_t slot) {
    for (uint32_t i = 0; i < cache->swap_count; i++)
        if (cache->swaps[i].slot == slot)
            return true;
    return false;
}

void mr_cache_lend(void *experts, uint64_t floor) {
    mr_experts *e = experts;
    mr_cache *cache = &e->cache;
    while (cache->usable &&
           cache->slots[cache->usable - 1].offset + cache->slots[cache->usable - 1].bytes > floor) {
        if (is_being_filled(cache, --cache->usable))
            mr_cache_collect(e, true);
        evict(e, &cache->slots[cache->usable]);
    }
    while (cache->usable < cache->slot_count &&
           cache->slots[cache->usable].offset + cache->slots[cache->usable].bytes <= floor)
        cache->usable++;
}

static moraine_status swap(mr_experts *e, uint64_t max_bytes, moraine_error *error) {
    mr_cache *cache = &e->cache;
    if (!cache->usable || cache->resident_count == mr_expert_total(e->weights))
        return MORAINE_OK;
    uint32_t count = mr_ranking_choose(e->ranking, cache->slots, cache->usable, max_bytes, cache->swaps);
    e->stats.expert_swaps += count;
    return count ? start_swaps(e, count, error) : MORAINE_OK;
}

moraine_status mr_cache_adapt(mr_experts *e, moraine_error *error) {
    mr_cache *cache = &e->cache;
    if (cache->wait)
        cache->wait--;
    if (cache->wait || cache->swap_count)
        return MORAINE_OK;
    double seconds = LINK_SHARE * BUSY_INTERVAL * e->pass_seconds;
    uint64_t budget = (uint64_t)(seconds / mr_split_learnt(e->split).link_seconds_per_byte);
    if (cache->on_disk)
        budget = MR_MIN(budget, READ_BUDGET);
    MR_TRY(swap(e, MR_MAX(budget, (uint64_t)BUSY_SWAPS * mr_largest_expert(e->weights)), error));
    cache->wait = cache->swap_count >= BUSY_SWAPS ? BUSY_INTERVAL : CALM_INTERVAL;
    return MORAINE_OK;
}

moraine_status mr_experts_settle(mr_experts *e, moraine_error *error) {
    mr_cache_collect(e, true);
    MR_TRY(swap(e, UINT64_MAX, error));
    mr_cache_collect(e, true);
    return mr_device_check(e->device, error);
}
