/* Moving the snapshots out of an engine's slots, and into those of the next. */
#include "prefix_cache/suspend.h"

#include "prefix_cache/disk_cache.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static void suspend_slot(mr_slots *slots, mr_seq_slot *slot, mr_suspended_cache *cache) {
    mr_snapshots *snapshots = &slots->snapshots;
    assert(!slot->busy);
    mr_snapshots_take(snapshots, &slot->seq, MR_FOR_NEXT_TURN, false);
    const mr_prefix_query query = mr_seq_query(&slot->seq);
    mr_snapshot *end = mr_snapshots_find(snapshots, &query, query.count, &(uint32_t){0});
    if (end) {
        mr_snapshots_hold(end);
        if (mr_snapshots_fill(snapshots, end, 0))
            cache->idle[cache->idle_count++] =
                (mr_suspended_slot){end, slot->seq.boundaries, slot->seq.prompt_tail, slot->finite_logits};
        else
            mr_snapshots_release(snapshots, end);
    }
    mr_slots_evict(slots, slot);
}

static mr_seq_slot *latest_slot(const mr_snapshots *snapshots) {
    mr_seq_slot *latest = NULL;
    for (size_t i = 0; i < MR_MAX_SEQ_STATES; i++) {
        mr_seq_slot *slot = (mr_seq_slot *)snapshots->seqs[i];
        if (slot && (!latest || slot->idle_since > latest->idle_since))
            latest = slot;
    }
    return latest;
}

/* Their thread points to them, so they cannot move. */
static void drop_spares(mr_snapshots *snapshots) {
    const uint64_t bytes = snapshots->backend->saved.checkpoint_bytes;
    for (void *spare; (spare = mr_spares_take(&snapshots->spares));) {
        mr_pages_free(spare, bytes);
        snapshots->bytes -= mr_snapshot_footprint(bytes);
    }
    mr_spares_close(&snapshots->spares);
}

void mr_slots_suspend(mr_slots *slots, uint64_t spare_ram, mr_suspended_cache *cache) {
    mr_snapshots *snapshots = &slots->snapshots;
    *cache =
        (mr_suspended_cache){.format = snapshots->backend->saved, .transient_salts = slots->transient_salts};
    if (snapshots->budget)
        snapshots->budget = MR_MAX(snapshots->budget, snapshots->bytes + spare_ram);
    for (mr_seq_slot *slot; (slot = latest_slot(snapshots));)
        suspend_slot(slots, slot, cache);
    if (slots->disk) {
        mr_disk_cache_wait(slots->disk);
        for (mr_snapshot *written; (written = mr_disk_cache_collect(slots->disk));)
            mr_snapshots_release(snapshots, written);
    }
    drop_spares(snapshots);
    cache->snapshots = *snapshots;
    cache->snapshots.backend = NULL;
    *snapshots = (mr_snapshots){.backend = snapshots->backend};
}

/* The sequence has these pages too, as it had before it was suspended. */
static void drop_page_copies(mr_snapshots *snapshots, const mr_seq_state *seq) {
    const uint64_t bytes = snapshots->backend->saved.page_bytes;
    for (uint32_t i = 0; i < mr_pages_of(seq->count); i++) {
        mr_kv_page *page = seq->pages[i];
        if (!page || !page->bytes)
            continue;
        mr_pages_free(page->bytes, bytes);
        page->bytes = NULL;
        snapshots->bytes -= mr_snapshot_footprint(bytes);
    }
}

/* Resumes a prompt that continues the snapshot by one token. A failure leaves the snapshot as it was. */
static mr_seq_slot *restore_slot(mr_slots *slots, const mr_suspended_slot *idle) {
    const mr_snapshot *end = idle->snapshot;
    moraine_token *tokens =
        end->count < slots->plan->max_context ? calloc(end->count + 1, sizeof *tokens) : NULL;
    if (!tokens)
        return NULL;
    memcpy(tokens, end->tokens, end->count * sizeof *tokens);
    const mr_prefix_query prompt = {.tokens = tokens,
                                    .count = end->count + 1,
                                    .salt = end->salt,
                                    .boundaries = idle->boundaries,
                                    .own = end->count};
    mr_seq_slot *slot = NULL;
    if (mr_slots_acquire(slots, &prompt, &slot, NULL) == MORAINE_OK) {
        mr_slots_resume(slots, slot, &prompt, INFINITY, &(uint32_t){0}, NULL);
        slot->seq.prompt_tail = MR_MIN(idle->prompt_tail, slot->seq.count);
        slot->finite_logits = idle->finite_logits && !slot->invalid;
    }
    free(tokens);
    return slot;
}

/* The restored slots stay busy until all are back, so that an older one cannot evict the latest. */
static void restore_idle_slots(mr_slots *slots, const mr_suspended_cache *cache) {
    mr_seq_slot *restored[MR_MAX_SEQ_STATES];
    for (size_t i = 0; i < cache->idle_count; i++)
        restored[i] = restore_slot(slots, &cache->idle[i]);
    for (size_t i = cache->idle_count; i-- > 0;) {
        if (!restored[i])
            continue;
        if (!restored[i]->invalid)
            drop_page_copies(&slots->snapshots, &restored[i]->seq);
        mr_slots_release(slots, restored[i]);
    }
}

static void release_idle(mr_snapshots *snapshots, mr_suspended_cache *cache) {
    while (cache->idle_count)
        mr_snapshots_release(snapshots, cache->idle[--cache->idle_count].snapshot);
}

bool mr_slots_take_over(mr_slots *slots, mr_suspended_cache *cache) {
    mr_snapshots *snapshots = &slots->snapshots;
    mr_backend *backend = snapshots->backend;
    const uint64_t budget = snapshots->budget;
    assert(!snapshots->bytes && !latest_slot(snapshots));
    slots->transient_salts = cache->transient_salts;
    if (!budget || backend->saved.layout != cache->format.layout ||
        backend->saved.checkpoint_bytes != cache->format.checkpoint_bytes ||
        backend->saved.page_bytes != cache->format.page_bytes) {
        const bool empty = !cache->snapshots.count;
        mr_suspended_cache_free(cache);
        return empty;
    }
    *snapshots = cache->snapshots;
    snapshots->backend = backend;
    if (snapshots->bytes > budget)
        restore_idle_slots(slots, cache);
    release_idle(snapshots, cache);
    mr_snapshots_limit(snapshots, budget);
    *cache = (mr_suspended_cache){0};
    return true;
}

void mr_suspended_cache_free(mr_suspended_cache *cache) {
    mr_backend sizes_only = {.saved = cache->format};
    cache->snapshots.backend = &sizes_only;
    release_idle(&cache->snapshots, cache);
    mr_snapshots_clear(&cache->snapshots);
    *cache = (mr_suspended_cache){0};
}
