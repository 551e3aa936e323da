/* Sequence slots: eviction, the accounting of their memory, and resuming a prompt from the prefix cache. */
#include "prefix_cache/slots.h"

#include "base/hash.h"
#include "prefix_cache/disk_cache.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    IDLE_SECONDS = 120,  /* after which only the latest idle slot keeps its memory from the experts */
    SPARE_TOKENS = 4096, /* a slot may hold this much more than twice what it needs */
    RESTORE_PAGES = 4,   /* that are loaded between two looks at the clock */
    DISK_GAIN = 8,       /* an entry on disk is read if it saves more than one token in this many */
};

_Static_assert(MR_DECODE_ROWS + MR_IDLE_SLOTS + 1 < MR_MAX_SEQ_STATES, "the running and idle slots must fit");

/* Visits each slot, which may be freed meanwhile. */
#define EACH_SLOT(slots, slot)                                                                               \
    for (mr_seq_state **link = (slots)->snapshots.seqs; link < (slots)->snapshots.seqs + MR_MAX_SEQ_STATES;  \
         link++)                                                                                             \
        for (mr_seq_slot * (slot) = (mr_seq_slot *)*link; (slot); (slot) = NULL)

static uint32_t lookup_mask(uint32_t max_context) {
    return mr_table_mask(max_context);
}

uint64_t mr_plan_sequence(const moraine_plan *plan, uint32_t tokens) {
    uint64_t held = mr_round_up(tokens, MR_PAGE_TOKENS);
    return plan->sequence_base +
           (plan->kv_resident ? MR_MIN(held, plan->kv_resident) : held) * plan->sequence_per_token;
}

uint64_t mr_slot_ram_bytes(uint32_t max_context) {
    return sizeof(mr_seq_slot) + mr_pages_of(max_context) * sizeof(mr_kv_page *) +
           max_context * sizeof(moraine_token) + (lookup_mask(max_context) + 1ULL) * sizeof(uint32_t);
}

/* ---- Releasing and evicting ---- */

/* Queues for the disk those snapshots of the slot's prefixes that a later request is likely to resume
 * from. */
static void write_prefixes(mr_slots *slots, const mr_seq_slot *slot) {
    if (!slots->disk || !slot->finite_logits || mr_salt_is_transient(slot->seq.salt))
        return;
    mr_snapshots *snapshots = &slots->snapshots;
    uint32_t known = 0, limit = slot->seq.count;
    const mr_prefix_query query = mr_seq_query(&slot->seq);
    bool queued = false;
    for (mr_snapshot *at; (at = mr_snapshots_find(snapshots, &query, limit, &known));) {
        limit = at->count - 1;
        /* The disk evicts by last use, and sees no hit in RAM unless the snapshot is queued again. A write
         * that is still queued does not count, since a newer one may evict what it writes. */
        const bool renew = at->purpose == MR_FOR_SHARING && (at->refs == 1 || queued);
        /* A file has no lookahead, which only a checkpoint for sharing can do without. */
        if ((at->on_disk && !renew) || at->purpose == MR_FOR_EDITS ||
            (at->lookahead && at->purpose != MR_FOR_SHARING))
            continue;
        mr_snapshots_hold(at);
        at->on_disk = mr_snapshots_fill(snapshots, at, 0) && mr_disk_cache_write(slots->disk, at);
        queued |= at->on_disk;
        if (!at->on_disk)
            mr_snapshots_release(snapshots, at);
    }
}

static void release_written(mr_slots *slots) {
    for (mr_snapshot *written; slots->disk && (written = mr_disk_cache_collect(slots->disk));)
        mr_snapshots_release(&slots->snapshots, written);
}

static void snapshot_end(mr_slots *slots, mr_seq_slot *slot) {
    if (!slot->invalid)
        mr_snapshots_take(&slots->snapshots, &slot->seq, MR_FOR_NEXT_TURN, false);
    write_prefixes(slots, slot);
}

static void free_slot(mr_slots *slots, mr_seq_slot *slot) {
    mr_backend *backend = slots->snapshots.backend;
    for (uint32_t i = 0; i < mr_pages_of(slots->plan->max_context); i++)
        assert(!slot->seq.pages[i]); /* no snapshot depends on the state */
    backend->ops->state_free(backend, slot->seq.state);
    for (size_t i = 0; i < MR_MAX_SEQ_STATES; i++)
        if (slots->snapshots.seqs[i] == &slot->seq)
            slots->snapshots.seqs[i] = NULL;
    free(slot);
}

void mr_slots_evict(mr_slots *slots, mr_seq_slot *slot) {
    snapshot_end(slots, slot);
    mr_snapshots_detach(&slots->snapshots, &slot->seq, 0);
    free_slot(slots, slot);
}

bool mr_slots_evict_idle(mr_slots *slots) {
    mr_seq_slot *oldest = NULL;
    EACH_SLOT(slots, slot) {
        if (!slot->busy && (!oldest || slot->idle_since < oldest->idle_since))
            oldest = slot;
    }
    if (oldest)
        mr_slots_evict(slots, oldest);
    return oldest;
}

/* Beside the latest idle slot, the longest stays: it costs most to restore after a side request. */
void mr_slots_trim_idle(mr_slots *slots, double deadline) {
    if (!slots->untrimmed_since)
        return;
    mr_seq_slot *latest = NULL, *longest = NULL;
    EACH_SLOT(slots, slot) {
        if (!slot->busy && (!latest || slot->idle_since >= latest->idle_since))
            latest = slot;
    }
    EACH_SLOT(slots, slot) {
        if (!slot->busy && slot != latest && latest->idle_since - slot->idle_since < IDLE_SECONDS &&
            (!longest || slot->seq.count > longest->seq.count))
            longest = slot;
    }
    EACH_SLOT(slots, slot) {
        if (slot->busy || slot == latest || slot == longest)
            continue;
        mr_snapshots_take(&slots->snapshots, &slot->seq, MR_FOR_NEXT_TURN, false);
        if (!mr_snapshots_copy_out(&slots->snapshots, &slot->seq, deadline))
            return;
        mr_slots_evict(slots, slot);
    }
    slots->untrimmed_since = 0;
    mr_snapshots_prepare(&slots->snapshots);
}

void mr_slots_release(mr_slots *slots, mr_seq_slot *slot) {
    assert(slot->busy);
    release_written(slots);
    slot->invalid |= mr_salt_is_transient(slot->seq.salt);
    if (!slots->snapshots.budget || slot->invalid || slot->seq.count == 0) {
        mr_slots_evict(slots, slot);
        return;
    }
    slot->busy = false;
    slot->reserved = slot->seq.state->capacity;
    slot->idle_since = mr_seconds();
    slot->needs_flush = true;
}

void mr_slots_flush_idle(mr_slots *slots) {
    uint32_t idle = 0;
    bool flushed = false;
    EACH_SLOT(slots, slot) {
        idle += !slot->busy;
        if (!slot->needs_flush)
            continue;
        slot->needs_flush = false;
        write_prefixes(slots, slot);
        flushed = true;
    }
    if (!flushed)
        return;
    slots->untrimmed_since = mr_seconds();
    if (idle > MR_IDLE_SLOTS + 1)
        mr_slots_trim_idle(slots, INFINITY);
    else
        mr_snapshots_prepare(&slots->snapshots);
}

void mr_slots_invalidate(mr_slots *slots, mr_seq_slot *slot) {
    slot->invalid = true;
    slot->finite_logits = false;
    const mr_prefix_query query = mr_seq_query(&slot->seq);
    mr_snapshots_drop_prefixes(&slots->snapshots, &query);
    if (slots->disk)
        mr_disk_cache_drop_prefixes(slots->disk, &query);
}

void mr_slots_close(mr_slots *slots) {
    EACH_SLOT(slots, slot) {
        if (slots->disk) {
            snapshot_end(slots, slot);
            mr_disk_cache_wait(slots->disk);
            release_written(slots);
        }
    }
    if (slots->disk) {
        mr_disk_cache_wait(slots->disk);
        release_written(slots);
        mr_disk_cache_close(slots->disk);
    }
    mr_snapshots_clear(&slots->snapshots);
    EACH_SLOT(slots, slot) {
        free_slot(slots, slot);
    }
}

/* ---- Memory ---- */

/* Whether the plan has room for `tokens` in `slot`, which is NULL if new, beside the busy slots and perhaps
 * the idle ones. A slot that is alone always has. */
static bool stage_has_room(mr_slots *slots, const moraine_plan *plan, const mr_seq_slot *slot,
                           uint32_t tokens, bool with_idle) {
    uint64_t bytes = mr_plan_sequence(plan, tokens), pages = mr_pages_of(tokens);
    bool alone = true;
    EACH_SLOT(slots, other) {
        if (other != slot && (other->busy || with_idle)) {
            bytes += mr_plan_sequence(plan, other->reserved);
            pages += mr_pages_of(other->reserved);
            alone = false;
        }
    }
    return alone || (bytes <= plan->sequence_room &&
                     pages * MR_PAGE_TOKENS * plan->ram_per_token <= plan->ram_sequences);
}

static bool has_room(mr_slots *slots, const mr_seq_slot *slot, uint32_t tokens, bool with_idle) {
    for (uint32_t stage = 0; stage < MR_MAX(slots->plan->card_count, 1); stage++)
        if (!stage_has_room(slots, mr_plan_of_stage(slots->plan, stage), slot, tokens, with_idle))
            return false;
    return true;
}

static moraine_status make_room(mr_slots *slots, const mr_seq_slot *slot, uint32_t tokens,
                                moraine_error *error) {
    if (!has_room(slots, slot, tokens, false))
        return mr_fail(error, MORAINE_ERROR_MEMORY, "other requests leave no room for %u tokens", tokens);
    while (!has_room(slots, slot, tokens, true))
        mr_slots_evict_idle(slots);
    return MORAINE_OK;
}

moraine_status mr_slots_new_state(mr_slots *slots, mr_state **state, moraine_error *error) {
    mr_backend *backend = slots->snapshots.backend;
    moraine_status status;
    do
        status = backend->ops->state_new(backend, state, error);
    while (status == MORAINE_ERROR_MEMORY && mr_slots_evict_idle(slots));
    return status;
}

moraine_status mr_slots_grow_state(mr_slots *slots, mr_state *state, uint32_t tokens, moraine_error *error) {
    mr_backend *backend = slots->snapshots.backend;
    moraine_status status;
    do
        status = tokens > state->capacity ? backend->ops->state_reserve(backend, state, tokens, error)
                                          : MORAINE_OK;
    while (status == MORAINE_ERROR_MEMORY && mr_slots_evict_idle(slots));
    return status;
}

moraine_status mr_slots_reserve(mr_slots *slots, mr_seq_slot *slot, uint32_t tokens, moraine_error *error) {
    assert(slot->busy && tokens <= slots->plan->max_context);
    if (mr_pages_of(tokens) > mr_pages_of(slot->reserved))
        MR_TRY(make_room(slots, slot, tokens, error));
    slot->reserved = MR_MAX(slot->reserved, tokens);
    return mr_slots_grow_state(slots, slot->seq.state, tokens, error);
}

static moraine_status new_slot(mr_slots *slots, uint32_t tokens, mr_seq_slot **made, moraine_error *error) {
    const uint32_t context = slots->plan->max_context;
    mr_backend *backend = slots->snapshots.backend;
    mr_state *state = NULL;
    MR_TRY(make_room(slots, NULL, tokens, error));
    MR_TRY(mr_slots_new_state(slots, &state, error));
    mr_seq_slot *slot = calloc(1, mr_slot_ram_bytes(context));
    if (!slot) {
        backend->ops->state_free(backend, state);
        return mr_fail_memory(error, "a sequence slot");
    }
    slot->seq = (mr_seq_state){.state = state, .pages = (mr_kv_page **)(slot + 1)};
    slot->seq.tokens = (moraine_token *)(slot->seq.pages + mr_pages_of(context));
    slot->lookup =
        (mr_prompt_lookup){.table = (uint32_t *)(slot->seq.tokens + context), .mask = lookup_mask(context)};
    mr_seq_state **link = slots->snapshots.seqs;
    while (*link) {
        link++;
        assert(link < slots->snapshots.seqs + MR_MAX_SEQ_STATES);
    }
    *link = &slot->seq;
    *made = slot;
    return MORAINE_OK;
}

/* How many of the prompt's first `limit` tokens the slot starts with. */
static uint32_t shared_with(const mr_seq_slot *slot, const mr_prefix_query *prompt, uint32_t limit) {
    return mr_digest_equal(slot->seq.salt, prompt->salt)
               ? mr_common_prefix(slot->seq.tokens, slot->seq.count, prompt->tokens, limit)
               : 0;
}

static bool continues(const mr_prefix_query *prompt, const mr_seq_slot *slot) {
    return shared_with(slot, prompt, prompt->count - 1) == slot->seq.count &&
           mr_query_accepts(prompt, slot->seq.count, mr_seq_is_unaligned(&slot->seq)) &&
           mr_query_follows(prompt, slot->seq.count, slot->seq.lookahead);
}

/* The tokens whose KV cache the slot keeps if it loads a snapshot of the prompt's first `count`. */
static uint32_t kept_for(const mr_seq_slot *slot, const mr_prefix_query *prompt, uint32_t count) {
    const uint32_t common = shared_with(slot, prompt, count);
    return common < count ? common - common % MR_PAGE_TOKENS : common;
}

/* The slot's tokens that the prompt need not prefill or load. */
static uint32_t usable_in(const mr_seq_slot *slot, const mr_prefix_query *prompt,
                          const mr_snapshot *snapshot) {
    return continues(prompt, slot) ? slot->seq.count : kept_for(slot, prompt, snapshot ? snapshot->count : 0);
}

/* The idle slot that the prompt continues, or whose last prompt it repeats, or most of whose KV cache it can
 * use. */
static mr_seq_slot *closest_idle(mr_slots *slots, const mr_prefix_query *prompt) {
    uint32_t known = 0, most = 0;
    const mr_snapshot *snapshot = mr_snapshots_find(&slots->snapshots, prompt, prompt->count - 1, &known);
    mr_seq_slot *closest = NULL;
    EACH_SLOT(slots, slot) {
        const uint32_t usable = slot->busy ? 0 : usable_in(slot, prompt, snapshot);
        if (usable > most && (usable >= slot->seq.prompt_tail || usable >= slot->seq.count / 2)) {
            closest = slot;
            most = usable;
        }
    }
    return closest;
}

moraine_status mr_slots_acquire(mr_slots *slots, const mr_prefix_query *prompt, mr_seq_slot **slot,
                                moraine_error *error) {
    const uint32_t count = prompt->count;
    if (!has_room(slots, NULL, count, false))
        return make_room(slots, NULL, count, error);
    release_written(slots);
    slots->snapshots.clock++;
    mr_seq_slot *chosen = closest_idle(slots, prompt);
    if (chosen && has_room(slots, chosen, MR_MAX(chosen->reserved, count), false)) {
        chosen->busy = true;
        make_room(slots, chosen, MR_MAX(chosen->reserved, count), NULL);
    } else {
        MR_TRY(new_slot(slots, count, &chosen, error));
        chosen->seq.salt = prompt->salt;
        chosen->seq.boundaries = prompt->boundaries;
    }
    chosen->busy = true;
    chosen->reserved = MR_MAX(chosen->reserved, count);
    *slot = chosen;
    return MORAINE_OK;
}

/* ---- Resuming ---- */

void mr_slots_checkpoint(mr_slots *slots, mr_seq_slot *slot, mr_purpose purpose) {
    assert(slot->busy && !slot->invalid && slot->seq.count <= slot->seq.state->capacity);
    release_written(slots);
    mr_snapshots_take(&slots->snapshots, &slot->seq, purpose, purpose == MR_FOR_NEXT_TURN);
    slot->checkpointed = slot->seq.count;
}

/* Cuts the slot's KV cache to `kept` tokens. Unless that is 0, the slot is invalid until it loads a
 * checkpoint. */
static void roll_back(mr_slots *slots, mr_seq_slot *slot, uint32_t kept) {
    mr_backend *backend = slots->snapshots.backend;
    assert(kept <= slot->seq.count);
    mr_snapshots_detach(&slots->snapshots, &slot->seq, kept);
    if (kept == 0 && (slot->seq.count || slot->invalid))
        backend->ops->state_clear(backend, slot->seq.state);
    slot->seq.count = slot->checkpointed = kept;
    slot->seq.unaligned_from = 0;
    slot->seq.lookahead = 0;
    if (slot->lookup.indexed > kept)
        mr_lookup_clear(&slot->lookup);
    slot->invalid = kept > 0;
    slot->finite_logits = false;
}

static void set_position(mr_seq_slot *slot, const moraine_token *tokens, uint32_t count, bool unaligned) {
    assert(slot->seq.count <= count && count <= slot->seq.state->capacity);
    memcpy(slot->seq.tokens + slot->seq.count, tokens + slot->seq.count,
           (count - slot->seq.count) * sizeof *tokens);
    slot->seq.count = slot->checkpointed = count;
    slot->seq.unaligned_from = unaligned ? count : 0;
    slot->invalid = false;
}

/* Makes room for the next pages of a restore of `count` tokens, which end before page `*end`. */
static moraine_status reserve_next_pages(mr_slots *slots, mr_seq_slot *slot, uint32_t count, uint32_t *end,
                                         moraine_error *error) {
    *end = MR_MIN(mr_pages_of(slot->seq.count) + RESTORE_PAGES, mr_pages_of(count));
    return mr_slots_reserve(slots, slot, MR_MIN(*end * MR_PAGE_TOKENS, count), error);
}

/* The slot now has the KV cache of the pages before `end`, where a later call can go on. */
static void keep_pages(mr_seq_slot *slot, const moraine_token *tokens, uint32_t end) {
    set_position(slot, tokens, end * MR_PAGE_TOKENS, false);
    slot->invalid = true;
}

/* The slot has the KV cache of the snapshot's first `kept` tokens, and the snapshot's other pages are in
 * RAM. */
static moraine_status load_snapshot(mr_slots *slots, mr_seq_slot *slot, mr_snapshot *snapshot, uint32_t kept,
                                    double deadline, moraine_error *error) {
    mr_backend *backend = slots->snapshots.backend;
    mr_seq_state *seq = &slot->seq;
    roll_back(slots, slot, kept);
    slot->invalid = true;
    snapshot->used = slots->snapshots.clock;
    for (uint32_t end = 0;;) {
        MR_TRY(reserve_next_pages(slots, slot, snapshot->count, &end, error));
        for (uint32_t i = mr_pages_of(seq->count); i < end; i++)
            MR_TRY(backend->ops->page_load(backend, seq->state, i, snapshot->pages[i]->bytes, error));
        if (end == mr_pages_of(snapshot->count))
            break;
        keep_pages(slot, snapshot->tokens, end);
        if (mr_seconds() >= deadline)
            return MORAINE_OK;
    }
    MR_TRY(backend->ops->checkpoint_load(backend, seq->state, snapshot->checkpoint, error));
    for (uint32_t i = 0; i < snapshot->count / MR_PAGE_TOKENS; i++)
        if (!seq->pages[i] && snapshot->pages[i]->bytes)
            seq->pages[i] = snapshot->pages[i];
    set_position(slot, snapshot->tokens, snapshot->count, snapshot->unaligned);
    seq->lookahead = snapshot->lookahead;
    return MORAINE_OK;
}

/* Sets `*loaded` unless the snapshot's pages do not fit the budget. */
static moraine_status try_snapshot(mr_slots *slots, mr_seq_slot *slot, mr_snapshot *snapshot,
                                   const mr_prefix_query *prompt, double deadline, bool *loaded,
                                   moraine_error *error) {
    uint32_t kept = kept_for(slot, prompt, snapshot->count);
    if (slot->seq.state->capacity > 2 * prompt->count + SPARE_TOKENS)
        kept = 0;
    mr_snapshots_hold(snapshot);
    *loaded = mr_snapshots_fill(&slots->snapshots, snapshot, mr_pages_of(kept));
    moraine_status status =
        *loaded ? load_snapshot(slots, slot, snapshot, kept, deadline, error) : MORAINE_OK;
    mr_snapshots_release(&slots->snapshots, snapshot);
    return status;
}

/* An entry that cannot be read leaves the slot invalid and `*intact` false, and is not found again. */
static moraine_status try_entry(mr_slots *slots, mr_seq_slot *slot, mr_disk_entry *entry,
                                const mr_prefix_query *prompt, double deadline, bool *intact,
                                moraine_error *error) {
    const uint32_t count = entry->file->count;
    const bool unaligned = mr_entry_is_unaligned(entry->file);
    const mr_purpose purpose = unaligned ? MR_FOR_NEXT_TURN : entry->file->purpose;
    const uint32_t kept = slot->invalid ? kept_for(slot, prompt, count) : 0;
    roll_back(slots, slot, kept - kept % MR_PAGE_TOKENS);
    slot->invalid = true;
    for (uint32_t end = 0;;) {
        MR_TRY(reserve_next_pages(slots, slot, count, &end, error));
        MR_TRY(mr_disk_cache_read(slots->disk, entry, mr_pages_of(slot->seq.count), end,
                                  slots->snapshots.backend, slot->seq.state, intact, error));
        if (!*intact)
            return MORAINE_OK;
        if (end == mr_pages_of(count))
            break;
        keep_pages(slot, prompt->tokens, end);
        if (mr_seconds() >= deadline)
            return MORAINE_OK;
    }
    set_position(slot, prompt->tokens, count, unaligned);
    mr_snapshots_take(&slots->snapshots, &slot->seq, purpose, false);
    return MORAINE_OK;
}

moraine_status mr_slots_resume(mr_slots *slots, mr_seq_slot *slot, const mr_prefix_query *prompt,
                               double deadline, uint32_t *known, moraine_error *error) {
    const uint32_t count = prompt->count;
    assert(slot->busy && mr_digest_equal(slot->seq.salt, prompt->salt));
    *known = 0;
    EACH_SLOT(slots, other) {
        uint32_t common = slots->snapshots.budget ? shared_with(other, prompt, count) : 0;
        *known = MR_MAX(*known, common);
    }
    const mr_snapshot *best = mr_snapshots_find(&slots->snapshots, prompt, count - 1, known);
    if (usable_in(slot, prompt, best) < MR_MIN(slot->seq.count, slot->seq.prompt_tail))
        snapshot_end(slots, slot); /* more than a reply would be lost */

    struct mr_disk_cache *disk = mr_salt_is_transient(prompt->salt) ? NULL : slots->disk;
    for (uint32_t limit = count - 1;;) {
        bool continued = !slot->invalid && continues(prompt, slot);
        uint32_t live = continued ? slot->seq.count : 0;
        mr_snapshot *snapshot = mr_snapshots_find(&slots->snapshots, prompt, limit, known);
        uint32_t in_ram = MR_MAX(live, snapshot ? snapshot->count : 0);
        mr_disk_entry *entry = disk ? mr_disk_cache_find(disk, prompt, count - 1, known) : NULL;
        if (entry && entry->file->count - entry->file->count / DISK_GAIN > in_ram) {
            bool intact = false;
            MR_TRY(try_entry(slots, slot, entry, prompt, deadline, &intact, error));
            if (intact && slot->invalid)
                return MORAINE_OK;
        } else if (snapshot && snapshot->count > live) {
            bool loaded = false;
            limit = snapshot->count - 1;
            MR_TRY(try_snapshot(slots, slot, snapshot, prompt, deadline, &loaded, error));
            if (loaded)
                return MORAINE_OK;
        } else {
            if (!continued)
                roll_back(slots, slot, 0);
            return MORAINE_OK;
        }
    }
}

void mr_slots_stats(mr_slots *slots, moraine_stats *stats) {
    release_written(slots);
    stats->conversations = 0;
    for (const mr_snapshot *at = slots->snapshots.list; at; at = at->next)
        stats->conversations += !at->extended;
    stats->cache_ram = slots->snapshots.bytes;
    stats->cache_disk = slots->disk ? mr_disk_cache_bytes(slots->disk) : 0;
    if (slots->plan->device)
        return;
    stats->ram_sequences = 0;
    EACH_SLOT(slots, slot) {
        stats->ram_sequences += mr_plan_sequence(slots->plan, slot->seq.state->capacity);
    }
}
