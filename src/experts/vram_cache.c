/* The expert cache. Residency changes only between passes: a victim is a miss from the next pass on, and its
 * successor a hit from the first pass after its copy has landed. A victim that RAM lacks is copied there
 * first, and is a hit until then. */
#include "experts/internal.h"

enum {
    BUSY_INTERVAL = 4, /* passes between rounds of swaps while they find much to do, */
    CALM_INTERVAL = 16,
    BUSY_SWAPS = 8, /* which is this many */
};
#define LINK_SHARE 0.5            /* of the time, that swaps may have the link */
#define READ_BUDGET (24 * MR_MIB) /* a round, where a swap may mean reading a disk while the pass waits */

static void evict(mr_experts *e, mr_vram_slot *slot) {
    if (slot->expert != MR_NO_EXPERT)
        mr_set_resident(e, slot->expert, 0);
    slot->expert = MR_NO_EXPERT;
}

/* Whether the slot's tenant is nowhere else, though RAM has beds of its size. */
static bool needs_saving(const mr_experts *e, const mr_vram_slot *slot) {
    return slot->expert != MR_NO_EXPERT && !mr_store_host_copy(e->store, slot->expert)->ram &&
           mr_size_class_of(e, slot->expert)->count;
}

/* Starts to copy the slot's tenant to a bed, if it gets one. */
static mr_ram_slot *save(mr_experts *e, const mr_vram_slot *slot, float chance) {
    mr_ram_slot *bed = mr_ram_cache_reserve(e, slot->expert, chance);
    if (bed)
        mr_stream_download(e->copies, bed->ram, slot->address, slot->bytes);
    return bed;
}

/* ---- Swaps ---- */

/* Keeps a newcomer's bed from others while it is read. */
static void hold(mr_experts *e, const mr_pending_swap *move, bool held) {
    mr_ram_slot *home = mr_store_host_copy(e->store, move->expert);
    home->busy = held && home->ram;
}

/* Evicts the victims of the first `count` moves, and starts to copy their successors. */
static moraine_status send(mr_experts *e, uint32_t count, moraine_error *error) {
    mr_vram_cache *cache = &e->vram;
    for (uint32_t i = 0; i < count; i++) {
        mr_vram_slot *slot = &cache->slots[cache->pending[i].slot];
        evict(e, slot);
        hold(e, &cache->pending[i], true);
        cache->uploads[i] = (mr_upload){cache->pending[i].expert, slot->address};
    }
    moraine_status status = mr_uploader_send(e->uploader, e->copies, cache->uploads, count, error);
    cache->pending_count = status == MORAINE_OK ? count : 0;
    if (status != MORAINE_OK) {
        mr_stream_sync(e->copies); /* the slots stay empty, and may be lent at once */
        for (uint32_t i = 0; i < count; i++)
            hold(e, &cache->pending[i], false);
    }
    return status;
}

/* Once the copies have landed. */
static void advance(mr_experts *e) {
    mr_vram_cache *cache = &e->vram;
    uint32_t left = 0;
    for (const mr_pending_swap *move = cache->pending; move < cache->pending + cache->pending_count; move++) {
        mr_vram_slot *slot = &cache->slots[move->slot];
        if (move->write_back) {
            mr_ram_cache_commit(e, move->write_back, slot->expert);
            cache->pending[left++] = (mr_pending_swap){.slot = move->slot, .expert = move->expert};
        } else {
            hold(e, move, false);
            slot->expert = move->expert;
            mr_set_resident(e, move->expert, slot->address);
        }
    }
    cache->pending_count = 0;
    if (left && send(e, left, NULL) == MORAINE_OK)
        mr_event_record(cache->copied, e->copies);
}

void mr_vram_cache_collect(mr_experts *e, bool wait) {
    mr_vram_cache *cache = &e->vram;
    while (cache->pending_count && (wait || mr_event_done(cache->copied))) {
        mr_event_sync(cache->copied);
        advance(e);
    }
}

/* Drops the swaps that would keep the pass waiting for more than `read_bytes` from the files. Where RAM has
 * beds, such an expert is read ahead instead, and gets its turn once it has one. */
static uint32_t spare_the_disk(mr_experts *e, uint32_t count, uint64_t read_bytes) {
    mr_swap *swaps = e->vram.swaps;
    uint32_t kept = 0;
    for (const mr_swap *swap = swaps; swap < swaps + count; swap++) {
        const mr_size_class *shelf = mr_size_class_of(e, swap->expert);
        if (!mr_is_on_disk(e, swap->expert)) {
            swaps[kept++] = *swap;
        } else if (shelf->count) {
            mr_ram_cache_prefetch(e, swap->expert);
        } else if (shelf->bytes <= read_bytes) {
            read_bytes -= shelf->bytes;
            swaps[kept++] = *swap;
        }
    }
    return kept;
}

/* Victims that have beds leave first, so that none of theirs is taken for a spare one. */
static moraine_status start_swaps(mr_experts *e, uint32_t count, moraine_error *error) {
    mr_vram_cache *cache = &e->vram;
    uint32_t ready = 0, later = 0;
    for (const mr_swap *swap = cache->swaps; swap < cache->swaps + count; swap++) {
        if (needs_saving(e, &cache->slots[swap->slot]))
            cache->swaps[later++] = *swap;
        else
            cache->pending[ready++] = (mr_pending_swap){.slot = swap->slot, .expert = swap->expert};
    }
    MR_TRY(send(e, ready, error));
    for (const mr_swap *swap = cache->swaps; swap < cache->swaps + later; swap++) {
        const mr_pending_swap move = {swap->slot, swap->expert, save(e, &cache->slots[swap->slot], 0)};
        if (move.write_back) {
            hold(e, &move, true);
            cache->pending[cache->pending_count++] = move;
        }
    }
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
        count = spare_the_disk(e, count, READ_BUDGET);
    return count ? start_swaps(e, count, error) : MORAINE_OK;
}

moraine_status mr_vram_cache_adapt(mr_experts *e, moraine_error *error) {
    mr_vram_cache *cache = &e->vram;
    if (cache->wait)
        cache->wait--;
    if (cache->wait || cache->pending_count)
        return MORAINE_OK;
    double seconds = LINK_SHARE * BUSY_INTERVAL * e->pass_seconds;
    uint64_t budget = (uint64_t)(seconds / mr_split_get_rates(e->split).link_seconds_per_byte);
    MR_TRY(swap(e, MR_MAX(budget, (uint64_t)BUSY_SWAPS * mr_largest_expert(e->weights)), false, error));
    cache->wait = cache->pending_count + e->ram.read_count >= BUSY_SWAPS ? BUSY_INTERVAL : CALM_INTERVAL;
    return MORAINE_OK;
}

moraine_status mr_experts_settle(mr_experts *e, moraine_error *error) {
    mr_vram_cache_collect(e, true);
    mr_ram_cache_collect(e, true);
    MR_TRY(swap(e, UINT64_MAX, true, error));
    mr_vram_cache_collect(e, true);
    return mr_device_check(e->device, error);
}

/* ---- Loans ---- */

/* Whether emptying these slots must wait for the swaps under way, or for the beds that those hold. */
static bool disturbs_swaps(const mr_experts *e, uint32_t first, uint32_t end) {
    const mr_vram_cache *cache = &e->vram;
    for (uint32_t i = 0; i < cache->pending_count; i++)
        if (cache->pending[i].slot >= first && cache->pending[i].slot < end)
            return true;
    for (uint32_t i = first; i < end && cache->pending_count; i++)
        if (needs_saving(e, &cache->slots[i]))
            return true;
    return false;
}

void mr_vram_cache_evict(mr_experts *e, uint32_t first, uint32_t end) {
    mr_vram_cache *cache = &e->vram;
    if (disturbs_swaps(e, first, end))
        mr_vram_cache_collect(e, true);
    for (mr_vram_slot *slot = cache->slots + first; slot < cache->slots + end; slot++)
        if (!needs_saving(e, slot))
            evict(e, slot);

    uint32_t count = 0; /* if any is left, no swap is under way */
    for (mr_vram_slot *slot = cache->slots + first; slot < cache->slots + end; slot++) {
        if (slot->expert == MR_NO_EXPERT)
            continue;
        mr_ram_slot *bed = save(e, slot, mr_ranking_probability(e->ranking, slot->expert));
        if (bed)
            cache->pending[count++] = (mr_pending_swap){.expert = slot->expert, .write_back = bed};
        evict(e, slot);
    }
    if (count)
        mr_stream_sync(e->copies);
    for (const mr_pending_swap *move = cache->pending; move < cache->pending + count; move++)
        mr_ram_cache_commit(e, move->write_back, move->expert);
}

static bool is_below(const mr_experts *e, uint32_t slot, uint64_t floor) {
    return e->vram.slots[slot].address + e->vram.slots[slot].bytes <= e->pool + floor;
}

void mr_vram_cache_set_pool_limit(void *experts, uint64_t floor) {
    mr_experts *e = experts;
    mr_vram_cache *cache = &e->vram;
    const uint32_t before = cache->usable;
    while (cache->usable > cache->first_in_pool && !is_below(e, cache->usable - 1, floor))
        cache->usable--;
    mr_vram_cache_evict(e, cache->usable, before);
    while (cache->usable < cache->slot_count && is_below(e, cache->usable, floor))
        cache->usable++;
}
