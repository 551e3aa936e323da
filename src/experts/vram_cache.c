/* The expert cache in VRAM: admission and eviction.
 *
 * VRAM has a fixed set of slots, each for one expert of its exact size. A pick of an expert that is in a slot
 * is a hit. decode_misses.c and prefill_stream.c compute a miss from elsewhere. An expert is evicted in one
 * of four ways.
 *
 *   1. A swap. Every few decode passes, policy/ranking.c scores each expert by how often it was picked
 *      recently and in the long run (a kind of LFU), and replaces the lowest scores in the slots by clearly
 *      higher ones. The copies run on their own stream, beside the following passes.
 *   2. A miss that has crossed PCIe anyway takes its place (keep_fetched.c, keep_streamed.c).
 *   3. The KV cache or a workspace grows down over its slot in the VRAM pool (backend/gpu/pool.h). When
 *      that memory is freed, swaps fill the slots again.
 *   4. Its slab is returned to the driver, because other programs need the VRAM (vram_slabs.c).
 *
 * In decode, the slots change only between passes. A victim is a miss from the next pass on, and its
 * successor is a hit from the first pass after its upload is complete. A victim that is not in RAM is first
 * written back there, and is a hit until then. */
#include "experts/internal.h"

#include <assert.h>

/* Choosing a round of swaps takes the host about a tenth of a pass, so rounds are only as frequent as they
 * need to be. A round is short, since a new request may have to wait for its end. */
enum {
    FULL_INTERVAL = 2,  /* decode passes between rounds, after one that used most of its budget */
    DISK_INTERVAL = 4,  /* after one that reads from the disk may have limited */
    BUSY_INTERVAL = 8,  /* after one of at least BUSY_SWAPS */
    IDLE_INTERVAL = 16, /* after a smaller one */
    BUSY_SWAPS = 8,
};
#define PCIE_SHARE 0.5            /* of the time, that swaps may use PCIe */
#define READ_BUDGET (24 * MR_MIB) /* that a round may read from the disk while the pass waits */

#ifndef NDEBUG
/* The slots and `resident` agree, and the counts are true. A pending swap brings an expert that is not in
 * VRAM, into a slot that is empty unless its occupant is being written back. */
static bool is_consistent(const mr_experts *e) {
    const mr_vram_cache *cache = &e->vram;
    uint32_t count = 0;
    uint64_t bytes = 0;
    for (const mr_vram_slot *slot = cache->slots; slot < cache->slots + cache->slot_count; slot++) {
        if (slot->expert == MR_NO_EXPERT)
            continue;
        if (cache->resident[slot->expert] != slot->address ||
            mr_bytes_of_expert(e->weights, slot->expert) != slot->bytes)
            return false;
        count++;
        bytes += slot->bytes;
    }
    for (uint32_t i = 0; i < cache->pending_count; i++) {
        const mr_pending_swap *pending = &cache->pending[i];
        const mr_vram_slot *slot = &cache->slots[pending->slot];
        if (cache->resident[pending->expert] ||
            mr_bytes_of_expert(e->weights, pending->expert) != slot->bytes ||
            (slot->expert != MR_NO_EXPERT) != (pending->write_back != NULL))
            return false;
    }
    return count == cache->resident_count && bytes == cache->resident_bytes;
}

/* No slot from `first` to before `end` holds an expert or awaits one. */
static bool are_unused(const mr_vram_cache *cache, uint32_t first, uint32_t end) {
    for (uint32_t i = 0; i < cache->pending_count; i++)
        if (cache->pending[i].slot >= first && cache->pending[i].slot < end)
            return false;
    for (uint32_t i = first; i < end; i++)
        if (cache->slots[i].expert != MR_NO_EXPERT)
            return false;
    return true;
}
#endif

static void evict(mr_experts *e, mr_vram_slot *slot) {
    if (slot->expert != MR_NO_EXPERT)
        mr_set_resident(e, slot->expert, 0);
    slot->expert = MR_NO_EXPERT;
}

/* Whether the slot's occupant has no host copy, though RAM has slots of its size. */
static bool needs_write_back(const mr_experts *e, const mr_vram_slot *slot) {
    return slot->expert != MR_NO_EXPERT && !mr_store_host_copy(e->store, slot->expert)->ram &&
           mr_size_class_of(e, slot->expert)->count;
}

/* Starts to copy the slot's occupant to a RAM slot, if it gets one. */
static mr_ram_slot *start_write_back(mr_experts *e, const mr_vram_slot *slot, float probability) {
    mr_ram_slot *ram_slot = mr_ram_cache_reserve(e, slot->expert, probability);
    if (ram_slot)
        mr_stream_download(e->copies, ram_slot->ram, slot->address, slot->bytes);
    return ram_slot;
}

/* ---- Swaps ---- */

/* Keeps the RAM slot that an upload reads from being reused. */
static void set_busy(mr_experts *e, const mr_pending_swap *pending, bool busy) {
    mr_ram_slot *host_copy = mr_store_host_copy(e->store, pending->expert);
    host_copy->busy = busy && host_copy->ram;
}

/* Evicts the victims of the first `count` pending swaps, and starts to upload their successors. */
static moraine_status start_uploads(mr_experts *e, uint32_t count, moraine_error *error) {
    mr_vram_cache *cache = &e->vram;
    for (uint32_t i = 0; i < count; i++) {
        mr_vram_slot *slot = &cache->slots[cache->pending[i].slot];
        evict(e, slot);
        set_busy(e, &cache->pending[i], true);
        cache->uploads[i] = (mr_upload){cache->pending[i].expert, slot->address};
    }
    moraine_status status = mr_uploader_send(e->uploader, e->copies, cache->uploads, count, error);
    cache->pending_count = status == MORAINE_OK ? count : 0;
    if (status != MORAINE_OK) {
        mr_stream_sync(e->copies); /* the slots stay empty, and the pool may take them at once */
        for (uint32_t i = 0; i < count; i++)
            set_busy(e, &cache->pending[i], false);
    }
    return status;
}

/* Once the copies are done: completes the uploads, and starts those that waited for a write-back. */
static void advance(mr_experts *e) {
    mr_vram_cache *cache = &e->vram;
    uint32_t left = 0;
    for (const mr_pending_swap *pending = cache->pending; pending < cache->pending + cache->pending_count;
         pending++) {
        mr_vram_slot *slot = &cache->slots[pending->slot];
        if (pending->write_back) {
            mr_ram_cache_commit(e, pending->write_back, slot->expert);
            cache->pending[left++] = (mr_pending_swap){.slot = pending->slot, .expert = pending->expert};
        } else {
            set_busy(e, pending, false);
            slot->expert = pending->expert;
            mr_set_resident(e, pending->expert, slot->address);
        }
    }
    cache->pending_count = 0;
    if (left && start_uploads(e, left, NULL) == MORAINE_OK)
        mr_event_record(cache->copied, e->copies);
}

void mr_vram_cache_collect(mr_experts *e, bool wait) {
    mr_vram_cache *cache = &e->vram;
    while (cache->pending_count && (wait || mr_event_done(cache->copied))) {
        mr_event_sync(cache->copied);
        advance(e);
        assert(is_consistent(e));
    }
}

/* Drops the swaps that would keep the pass waiting for more than `read_bytes` from the disk. If RAM has slots
 * for such an expert, it is prefetched instead, and a later round swaps it in. */
static uint32_t limit_disk_reads(mr_experts *e, uint32_t count, uint64_t read_bytes) {
    mr_swap *swaps = e->vram.swaps;
    uint32_t kept = 0;
    for (const mr_swap *swap = swaps; swap < swaps + count; swap++) {
        const mr_size_class *size_class = mr_size_class_of(e, swap->expert);
        if (!mr_is_on_disk(e, swap->expert)) {
            swaps[kept++] = *swap;
        } else if (size_class->count) {
            mr_ram_cache_prefetch(e, swap->expert);
        } else if (size_class->bytes <= read_bytes) {
            read_bytes -= size_class->bytes;
            swaps[kept++] = *swap;
        }
    }
    return kept;
}

/* Victims that have a host copy are evicted first, so that no write-back takes their RAM slots as spare. */
static moraine_status start_swaps(mr_experts *e, uint32_t count, moraine_error *error) {
    mr_vram_cache *cache = &e->vram;
    uint32_t ready = 0, later = 0;
    for (const mr_swap *swap = cache->swaps; swap < cache->swaps + count; swap++) {
        if (needs_write_back(e, &cache->slots[swap->slot]))
            cache->swaps[later++] = *swap;
        else
            cache->pending[ready++] = (mr_pending_swap){.slot = swap->slot, .expert = swap->expert};
    }
    MR_TRY(start_uploads(e, ready, error));
    for (const mr_swap *swap = cache->swaps; swap < cache->swaps + later; swap++) {
        const mr_pending_swap pending = {swap->slot, swap->expert,
                                         start_write_back(e, &cache->slots[swap->slot], 0)};
        if (pending.write_back) {
            set_busy(e, &pending, true);
            cache->pending[cache->pending_count++] = pending;
        }
    }
    assert(is_consistent(e));
    e->stats.expert_swaps += cache->pending_count;
    mr_event_record(cache->copied, e->copies);
    return MORAINE_OK;
}

static moraine_status swap(mr_experts *e, uint64_t max_bytes, bool may_wait, moraine_error *error) {
    mr_vram_cache *cache = &e->vram;
    if (!cache->usable || mr_all_gpu_resident(e))
        return MORAINE_OK;
    uint32_t count = mr_ranking_choose(e->ranking, cache->slots, cache->usable, max_bytes, cache->swaps);
    if (e->ram.on_disk && !may_wait)
        count = limit_disk_reads(e, count, READ_BUDGET);
    return count ? start_swaps(e, count, error) : MORAINE_OK;
}

/* After starting a round. Where more experts enter by keep_fetched.c, that follows the last few tokens, and
 * half as many rounds give the same hits. */
static uint32_t passes_to_wait(const mr_experts *e, uint64_t budget) {
    const uint32_t swaps = e->vram.pending_count, factor = e->vram.kept > swaps ? 2 : 1;
    if (swaps + e->ram.read_count < BUSY_SWAPS)
        return factor * IDLE_INTERVAL;
    if (e->ram.on_disk)
        return DISK_INTERVAL;
    return 4ULL * swaps * e->mean_bytes > 3 * budget ? FULL_INTERVAL : factor * BUSY_INTERVAL;
}

moraine_status mr_vram_cache_adapt(mr_experts *e, moraine_error *error) {
    mr_vram_cache *cache = &e->vram;
    if (cache->wait)
        cache->wait--;
    if (cache->wait || cache->pending_count)
        return MORAINE_OK;
    const double seconds = PCIE_SHARE * FULL_INTERVAL * e->pass_seconds;
    const uint64_t budget = MR_MAX((uint64_t)(seconds / mr_split_get_rates(e->split).link_seconds_per_byte),
                                   (uint64_t)BUSY_SWAPS * mr_largest_expert(e->weights));
    MR_TRY(swap(e, budget, false, error));
    cache->wait = passes_to_wait(e, budget);
    cache->kept = 0;
    return MORAINE_OK;
}

moraine_status mr_experts_settle(mr_experts *e, moraine_error *error) {
    mr_vram_cache_collect(e, true);
    mr_ram_cache_collect(e, true);
    mr_release_reserved(e, 0, e->vram.usable);
    MR_TRY(swap(e, UINT64_MAX, true, error));
    mr_vram_cache_collect(e, true);
    return mr_device_check(e->device, error);
}

/* ---- Eviction for the pool and for the driver ---- */

/* Whether evicting from these slots must wait for the pending swaps, or for the RAM slots that those use. */
static bool disturbs_swaps(const mr_experts *e, uint32_t first, uint32_t end) {
    const mr_vram_cache *cache = &e->vram;
    for (uint32_t i = 0; i < cache->pending_count; i++)
        if (cache->pending[i].slot >= first && cache->pending[i].slot < end)
            return true;
    for (uint32_t i = first; i < end && cache->pending_count; i++)
        if (needs_write_back(e, &cache->slots[i]))
            return true;
    return false;
}

void mr_vram_cache_evict(mr_experts *e, uint32_t first, uint32_t end) {
    mr_vram_cache *cache = &e->vram;
    mr_release_reserved(e, first, end);
    if (disturbs_swaps(e, first, end))
        mr_vram_cache_collect(e, true);
    for (mr_vram_slot *slot = cache->slots + first; slot < cache->slots + end; slot++)
        if (!needs_write_back(e, slot))
            evict(e, slot);

    uint32_t count = 0;
    for (mr_vram_slot *slot = cache->slots + first; slot < cache->slots + end; slot++) {
        if (slot->expert == MR_NO_EXPERT)
            continue;
        assert(cache->pending_count == 0); /* so its list is free to hold the write-backs */
        mr_ram_slot *ram_slot = start_write_back(e, slot, mr_ranking_probability(e->ranking, slot->expert));
        if (ram_slot)
            cache->pending[count++] = (mr_pending_swap){.expert = slot->expert, .write_back = ram_slot};
        evict(e, slot);
    }
    if (count)
        mr_stream_sync(e->copies);
    for (const mr_pending_swap *pending = cache->pending; pending < cache->pending + count; pending++)
        mr_ram_cache_commit(e, pending->write_back, pending->expert);
    assert(is_consistent(e) && are_unused(cache, first, end));
}

static bool is_below(const mr_experts *e, uint32_t slot, uint64_t limit) {
    return e->vram.slots[slot].address + e->vram.slots[slot].bytes <= e->pool + limit;
}

void mr_vram_cache_set_pool_limit(void *experts, uint64_t limit) {
    mr_experts *e = experts;
    mr_vram_cache *cache = &e->vram;
    const uint32_t before = cache->usable;
    while (cache->usable > cache->first_in_pool && !is_below(e, cache->usable - 1, limit))
        cache->usable--;
    mr_vram_cache_evict(e, cache->usable, before);
    while (cache->usable < cache->slot_count && is_below(e, cache->usable, limit))
        cache->usable++;
    assert(cache->usable >= cache->first_in_pool && are_unused(cache, cache->usable, cache->slot_count));
}
