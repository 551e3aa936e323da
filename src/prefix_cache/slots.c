#include "prefix_cache/slots.h"

#include "base/hash.h"
#include "prefix_cache/disk_cache.h"

#include <stdlib.h>
#include <string.h>

enum {
    IDLE_SECONDS = 120,  /* after which only the latest idle lane keeps its memory from the experts */
    SPARE_TOKENS = 4096, /* a lane may hold this much more than twice what it needs */
    DISK_GAIN = 8,       /* an entry on disk is read if it saves more than one token in this many */
};

_Static_assert(MR_DECODE_ROWS + MR_IDLE_SLOTS < MR_MAX_SEQ_STATES, "every job and idle lane has a track");

/* Visits each lane, which may be freed meanwhile. */
#define EACH_LANE(lanes, lane)                                                                               \
    for (mr_seq_state **slot = (lanes)->snapshots.seqs; slot < (lanes)->snapshots.seqs + MR_MAX_SEQ_STATES;  \
         slot++)                                                                                             \
        for (mr_seq_slot * (lane) = (mr_seq_slot *)*slot; (lane); (lane) = NULL)

static uint32_t suffix_mask(uint32_t max_context) {
    return mr_table_mask(max_context);
}

uint64_t mr_plan_sequence(const moraine_plan *plan, uint32_t tokens) {
    uint64_t held = mr_round_up(tokens, MR_PAGE_TOKENS);
    return plan->sequence_base +
           (plan->kv_resident ? MR_MIN(held, plan->kv_resident) : held) * plan->sequence_per_token;
}

uint64_t mr_slot_ram_bytes(uint32_t max_context) {
    return sizeof(mr_seq_slot) + mr_pages_of(max_context) * sizeof(mr_kv_page *) +
           max_context * sizeof(moraine_token) + (suffix_mask(max_context) + 1ULL) * sizeof(uint32_t);
}

/* ---- Giving lanes back ---- */

/* Hands the archive the snapshots on the lane's way that a later request is likely to start from. */
static void archive_lineage(mr_slots *lanes, const mr_seq_slot *lane) {
    if (!lanes->disk || !lane->finite_logits || mr_salt_is_transient(lane->seq.salt))
        return;
    mr_snapshots *snapshots = &lanes->snapshots;
    uint32_t known = 0, limit = lane->seq.count;
    const mr_prefix_query lookup = mr_seq_query(&lane->seq);
    bool queued = false;
    for (mr_snapshot *at; (at = mr_snapshots_find(snapshots, &lookup, limit, &known));) {
        limit = at->count - 1;
        /* The disk evicts by last use, and sees none from RAM unless the snapshot is handed over again. An
         * order that is still waiting does not serve, if a newer one would evict what it writes. */
        const bool renew = at->purpose == MR_FOR_SHARING && (at->refs == 1 || queued);
        /* A file has no lookahead, which only a cut for sharing can do without. */
        if ((at->on_disk && !renew) || at->purpose == MR_FOR_EDITS ||
            (at->lookahead && at->purpose != MR_FOR_SHARING))
            continue;
        mr_snapshots_hold(at);
        at->on_disk = mr_snapshots_fill(snapshots, at, 0) && mr_disk_cache_write(lanes->disk, at);
        queued |= at->on_disk;
        if (!at->on_disk)
            mr_snapshots_release(snapshots, at);
    }
}

static void release_written(mr_slots *lanes) {
    for (mr_snapshot *written; lanes->disk && (written = mr_disk_cache_collect(lanes->disk));)
        mr_snapshots_release(&lanes->snapshots, written);
}

static void remember_end(mr_slots *lanes, mr_seq_slot *lane) {
    if (!lane->invalid)
        mr_snapshots_take(&lanes->snapshots, &lane->seq, MR_FOR_NEXT_TURN, false);
    archive_lineage(lanes, lane);
}

static void free_lane(mr_slots *lanes, mr_seq_slot *lane) {
    mr_backend *backend = lanes->snapshots.backend;
    backend->ops->state_free(backend, lane->seq.state);
    for (size_t i = 0; i < MR_MAX_SEQ_STATES; i++)
        if (lanes->snapshots.seqs[i] == &lane->seq)
            lanes->snapshots.seqs[i] = NULL;
    free(lane);
}

void mr_slots_evict(mr_slots *lanes, mr_seq_slot *lane) {
    remember_end(lanes, lane);
    mr_snapshots_detach(&lanes->snapshots, &lane->seq, 0);
    free_lane(lanes, lane);
}

bool mr_slots_evict_idle(mr_slots *lanes) {
    mr_seq_slot *oldest = NULL;
    EACH_LANE(lanes, lane) {
        if (!lane->busy && (!oldest || lane->idle_since < oldest->idle_since))
            oldest = lane;
    }
    if (oldest)
        mr_slots_evict(lanes, oldest);
    return oldest;
}

/* Beside the latest lane, the longest stays: it is the dearest to bring back after a side request. */
static void trim_idle(mr_slots *lanes, const mr_seq_slot *latest) {
    mr_seq_slot *longest = NULL;
    EACH_LANE(lanes, lane) {
        if (!lane->busy && lane != latest && latest->idle_since - lane->idle_since < IDLE_SECONDS &&
            (!longest || lane->seq.count > longest->seq.count))
            longest = lane;
    }
    EACH_LANE(lanes, lane) {
        if (!lane->busy && lane != latest && lane != longest)
            mr_slots_evict(lanes, lane);
    }
}

void mr_slots_release(mr_slots *lanes, mr_seq_slot *lane) {
    release_written(lanes);
    lane->invalid |= mr_salt_is_transient(lane->seq.salt);
    if (!lanes->snapshots.budget || lane->invalid || lane->seq.count == 0) {
        mr_slots_evict(lanes, lane);
        return;
    }
    lane->busy = false;
    lane->reserved = lane->seq.state->capacity;
    lane->idle_since = mr_seconds();
    lane->needs_flush = true;
}

void mr_slots_flush_idle(mr_slots *lanes) {
    const mr_seq_slot *latest = NULL;
    EACH_LANE(lanes, lane) {
        if (!lane->needs_flush)
            continue;
        lane->needs_flush = false;
        archive_lineage(lanes, lane);
        latest = latest && latest->idle_since > lane->idle_since ? latest : lane;
    }
    if (!latest)
        return;
    trim_idle(lanes, latest);
    mr_snapshots_prepare(&lanes->snapshots);
}

void mr_slots_invalidate(mr_slots *lanes, mr_seq_slot *lane) {
    lane->invalid = true;
    lane->finite_logits = false;
    const mr_prefix_query lookup = mr_seq_query(&lane->seq);
    mr_snapshots_drop_prefixes(&lanes->snapshots, &lookup);
    if (lanes->disk)
        mr_disk_cache_drop_prefixes(lanes->disk, &lookup);
}

void mr_slots_close(mr_slots *lanes) {
    EACH_LANE(lanes, lane) {
        if (lanes->disk) {
            remember_end(lanes, lane);
            mr_disk_cache_wait(lanes->disk);
            release_written(lanes);
        }
    }
    if (lanes->disk) {
        mr_disk_cache_wait(lanes->disk);
        release_written(lanes);
        mr_disk_cache_close(lanes->disk);
    }
    mr_snapshots_clear(&lanes->snapshots);
    EACH_LANE(lanes, lane) {
        free_lane(lanes, lane);
    }
}

/* ---- Room ---- */

/* Whether the plan has room for `tokens` in `lane`, which is NULL if new, beside the busy lanes and perhaps
 * the idle ones. A lane that is alone always has. */
static bool has_room_in(mr_slots *lanes, const moraine_plan *plan, const mr_seq_slot *lane, uint32_t tokens,
                        bool with_idle) {
    uint64_t borrowed = mr_plan_sequence(plan, tokens), pages = mr_pages_of(tokens);
    bool alone = true;
    EACH_LANE(lanes, other) {
        if (other != lane && (other->busy || with_idle)) {
            borrowed += mr_plan_sequence(plan, other->reserved);
            pages += mr_pages_of(other->reserved);
            alone = false;
        }
    }
    return alone || (borrowed <= plan->sequence_room &&
                     pages * MR_PAGE_TOKENS * plan->ram_per_token <= plan->ram_sequences);
}

static bool has_room(mr_slots *lanes, const mr_seq_slot *lane, uint32_t tokens, bool with_idle) {
    for (uint32_t card = 0; card < MR_MAX(lanes->plan->card_count, 1); card++)
        if (!has_room_in(lanes, mr_plan_of_stage(lanes->plan, card), lane, tokens, with_idle))
            return false;
    return true;
}

static moraine_status make_room(mr_slots *lanes, const mr_seq_slot *lane, uint32_t tokens,
                                moraine_error *error) {
    if (!has_room(lanes, lane, tokens, false))
        return mr_fail(error, MORAINE_ERROR_MEMORY, "other requests leave no room for %u tokens", tokens);
    while (!has_room(lanes, lane, tokens, true))
        mr_slots_evict_idle(lanes);
    return MORAINE_OK;
}

moraine_status mr_slots_new_state(mr_slots *lanes, mr_state **state, moraine_error *error) {
    mr_backend *backend = lanes->snapshots.backend;
    moraine_status status;
    do
        status = backend->ops->state_new(backend, state, error);
    while (status == MORAINE_ERROR_MEMORY && mr_slots_evict_idle(lanes));
    return status;
}

moraine_status mr_slots_grow_state(mr_slots *lanes, mr_state *state, uint32_t tokens, moraine_error *error) {
    mr_backend *backend = lanes->snapshots.backend;
    moraine_status status;
    do
        status = tokens > state->capacity ? backend->ops->state_reserve(backend, state, tokens, error)
                                          : MORAINE_OK;
    while (status == MORAINE_ERROR_MEMORY && mr_slots_evict_idle(lanes));
    return status;
}

moraine_status mr_slots_reserve(mr_slots *lanes, mr_seq_slot *lane, uint32_t tokens, moraine_error *error) {
    if (mr_pages_of(tokens) > mr_pages_of(lane->reserved))
        MR_TRY(make_room(lanes, lane, tokens, error));
    lane->reserved = MR_MAX(lane->reserved, tokens);
    return mr_slots_grow_state(lanes, lane->seq.state, tokens, error);
}

static moraine_status new_lane(mr_slots *lanes, uint32_t tokens, mr_seq_slot **made, moraine_error *error) {
    const uint32_t context = lanes->plan->max_context;
    mr_backend *backend = lanes->snapshots.backend;
    mr_state *state = NULL;
    MR_TRY(make_room(lanes, NULL, tokens, error));
    MR_TRY(mr_slots_new_state(lanes, &state, error));
    mr_seq_slot *lane = calloc(1, mr_slot_ram_bytes(context));
    if (!lane) {
        backend->ops->state_free(backend, state);
        return mr_fail_memory(error, "a conversation");
    }
    lane->seq = (mr_seq_state){.state = state, .pages = (mr_kv_page **)(lane + 1)};
    lane->seq.tokens = (moraine_token *)(lane->seq.pages + mr_pages_of(context));
    lane->lookup =
        (mr_prompt_lookup){.table = (uint32_t *)(lane->seq.tokens + context), .mask = suffix_mask(context)};
    mr_seq_state **slot = lanes->snapshots.seqs;
    while (*slot)
        slot++;
    *slot = &lane->seq;
    *made = lane;
    return MORAINE_OK;
}

/* How many of the prompt's first `limit` tokens the lane starts with. */
static uint32_t shared_with(const mr_seq_slot *lane, const mr_prefix_query *prompt, uint32_t limit) {
    return mr_digest_equal(lane->seq.salt, prompt->salt)
               ? mr_common_prefix(lane->seq.tokens, lane->seq.count, prompt->tokens, limit)
               : 0;
}

static bool continues(const mr_prefix_query *prompt, const mr_seq_slot *lane) {
    return shared_with(lane, prompt, prompt->count - 1) == lane->seq.count &&
           mr_query_accepts(prompt, lane->seq.count, mr_seq_is_unaligned(&lane->seq)) &&
           mr_query_follows(prompt, lane->seq.count, lane->seq.lookahead);
}

/* The tokens whose K/V the lane keeps if it loads a snapshot of the prompt's first `count`. */
static uint32_t kept_for(const mr_seq_slot *lane, const mr_prefix_query *prompt, uint32_t count) {
    const uint32_t common = shared_with(lane, prompt, count);
    return common < count ? common - common % MR_PAGE_TOKENS : common;
}

/* The tokens of the lane that the prompt need not read or load. */
static uint32_t usable_in(const mr_seq_slot *lane, const mr_prefix_query *prompt,
                          const mr_snapshot *snapshot) {
    return continues(prompt, lane) ? lane->seq.count : kept_for(lane, prompt, snapshot ? snapshot->count : 0);
}

/* The idle lane that the prompt continues, or whose last prompt it repeats, or most of whose K/V it can use.
 */
static mr_seq_slot *closest_idle(mr_slots *lanes, const mr_prefix_query *prompt) {
    uint32_t known = 0, most = 0;
    const mr_snapshot *snapshot = mr_snapshots_find(&lanes->snapshots, prompt, prompt->count - 1, &known);
    mr_seq_slot *closest = NULL;
    EACH_LANE(lanes, lane) {
        const uint32_t usable = lane->busy ? 0 : usable_in(lane, prompt, snapshot);
        if (usable > most && (usable >= lane->seq.prompt_tail || usable >= lane->seq.count / 2)) {
            closest = lane;
            most = usable;
        }
    }
    return closest;
}

moraine_status mr_slots_acquire(mr_slots *lanes, const mr_prefix_query *prompt, mr_seq_slot **lane,
                                moraine_error *error) {
    const uint32_t count = prompt->count;
    if (!has_room(lanes, NULL, count, false))
        return make_room(lanes, NULL, count, error);
    release_written(lanes);
    lanes->snapshots.clock++;
    mr_seq_slot *chosen = closest_idle(lanes, prompt);
    if (chosen && has_room(lanes, chosen, MR_MAX(chosen->reserved, count), false)) {
        chosen->busy = true;
        make_room(lanes, chosen, MR_MAX(chosen->reserved, count), NULL);
    } else {
        MR_TRY(new_lane(lanes, count, &chosen, error));
        chosen->seq.salt = prompt->salt;
        chosen->seq.boundaries = prompt->boundaries;
    }
    chosen->busy = true;
    chosen->reserved = MR_MAX(chosen->reserved, count);
    *lane = chosen;
    return MORAINE_OK;
}

/* ---- Resuming ---- */

void mr_slots_checkpoint(mr_slots *lanes, mr_seq_slot *lane, mr_purpose purpose) {
    release_written(lanes);
    mr_snapshots_take(&lanes->snapshots, &lane->seq, purpose, purpose == MR_FOR_NEXT_TURN);
    lane->checkpointed = lane->seq.count;
}

/* Leaves the lane only the K/V of `kept` tokens. Unless that is none, it is spoilt until it gets a
 * checkpoint. */
static void wind_back(mr_slots *lanes, mr_seq_slot *lane, uint32_t kept) {
    mr_backend *backend = lanes->snapshots.backend;
    mr_snapshots_detach(&lanes->snapshots, &lane->seq, kept);
    if (kept == 0 && (lane->seq.count || lane->invalid))
        backend->ops->state_clear(backend, lane->seq.state);
    lane->seq.count = lane->checkpointed = kept;
    lane->seq.unaligned_from = 0;
    lane->seq.lookahead = 0;
    if (lane->lookup.indexed > kept)
        mr_lookup_clear(&lane->lookup);
    lane->invalid = kept > 0;
    lane->finite_logits = false;
}

static void arrive(mr_seq_slot *lane, const moraine_token *tokens, uint32_t count, bool unaligned) {
    memcpy(lane->seq.tokens + lane->seq.count, tokens + lane->seq.count,
           (count - lane->seq.count) * sizeof *tokens);
    lane->seq.count = lane->checkpointed = count;
    lane->seq.unaligned_from = unaligned ? count : 0;
    lane->invalid = false;
}

/* The lane has the K/V of the snapshot's first `kept` tokens, and the snapshot's other pages are in RAM. */
static moraine_status load(mr_slots *lanes, mr_seq_slot *lane, mr_snapshot *snapshot, uint32_t kept,
                           moraine_error *error) {
    mr_backend *backend = lanes->snapshots.backend;
    mr_seq_state *track = &lane->seq;
    wind_back(lanes, lane, kept);
    lane->invalid = true;
    MR_TRY(mr_slots_reserve(lanes, lane, snapshot->count, error));
    for (uint32_t i = mr_pages_of(kept); i < mr_pages_of(snapshot->count); i++)
        MR_TRY(backend->ops->page_load(backend, track->state, i, snapshot->pages[i]->bytes, error));
    MR_TRY(backend->ops->checkpoint_load(backend, track->state, snapshot->checkpoint, error));
    for (uint32_t i = 0; i < snapshot->count / MR_PAGE_TOKENS; i++)
        if (!track->pages[i] && snapshot->pages[i]->bytes)
            track->pages[i] = snapshot->pages[i];
    arrive(lane, snapshot->tokens, snapshot->count, snapshot->unaligned);
    track->lookahead = snapshot->lookahead;
    snapshot->used = lanes->snapshots.clock;
    return MORAINE_OK;
}

/* Sets `*loaded` unless the snapshot's pages do not fit the budget. */
static moraine_status try_snapshot(mr_slots *lanes, mr_seq_slot *lane, mr_snapshot *snapshot,
                                   const mr_prefix_query *prompt, bool *loaded, moraine_error *error) {
    uint32_t kept = kept_for(lane, prompt, snapshot->count);
    if (lane->seq.state->capacity > 2 * prompt->count + SPARE_TOKENS)
        kept = 0;
    mr_snapshots_hold(snapshot);
    *loaded = mr_snapshots_fill(&lanes->snapshots, snapshot, mr_pages_of(kept));
    moraine_status status = *loaded ? load(lanes, lane, snapshot, kept, error) : MORAINE_OK;
    mr_snapshots_release(&lanes->snapshots, snapshot);
    return status;
}

/* An entry that cannot be read leaves the lane spoilt, and is not found again. */
static moraine_status try_entry(mr_slots *lanes, mr_seq_slot *lane, mr_disk_entry *entry,
                                const moraine_token *tokens, moraine_error *error) {
    const uint32_t count = entry->file->count;
    const bool unaligned = mr_entry_is_unaligned(entry->file);
    const mr_purpose purpose = unaligned ? MR_FOR_NEXT_TURN : entry->file->purpose;
    wind_back(lanes, lane, 0);
    MR_TRY(mr_slots_reserve(lanes, lane, count, error));
    lane->invalid = true;
    bool sound = false;
    MR_TRY(mr_disk_cache_read(lanes->disk, entry, lanes->snapshots.backend, lane->seq.state, &sound, error));
    if (sound) {
        arrive(lane, tokens, count, unaligned);
        mr_snapshots_take(&lanes->snapshots, &lane->seq, purpose, false);
    }
    return MORAINE_OK;
}

moraine_status mr_slots_resume(mr_slots *lanes, mr_seq_slot *lane, const mr_prefix_query *prompt,
                               uint32_t *known, moraine_error *error) {
    const uint32_t count = prompt->count;
    *known = 0;
    EACH_LANE(lanes, other) {
        uint32_t common = lanes->snapshots.budget ? shared_with(other, prompt, count) : 0;
        *known = MR_MAX(*known, common);
    }
    const mr_snapshot *best = mr_snapshots_find(&lanes->snapshots, prompt, count - 1, known);
    if (usable_in(lane, prompt, best) < MR_MIN(lane->seq.count, lane->seq.prompt_tail))
        remember_end(lanes, lane); /* more than an answer would be lost */

    struct mr_disk_cache *archive = mr_salt_is_transient(prompt->salt) ? NULL : lanes->disk;
    for (uint32_t limit = count - 1;;) {
        bool goes_on = !lane->invalid && continues(prompt, lane);
        uint32_t live = goes_on ? lane->seq.count : 0;
        mr_snapshot *snapshot = mr_snapshots_find(&lanes->snapshots, prompt, limit, known);
        uint32_t in_ram = MR_MAX(live, snapshot ? snapshot->count : 0);
        mr_disk_entry *entry = archive ? mr_disk_cache_find(archive, prompt, count - 1, known) : NULL;
        if (entry && entry->file->count - entry->file->count / DISK_GAIN > in_ram) {
            MR_TRY(try_entry(lanes, lane, entry, prompt->tokens, error));
        } else if (snapshot && snapshot->count > live) {
            bool loaded = false;
            limit = snapshot->count - 1;
            MR_TRY(try_snapshot(lanes, lane, snapshot, prompt, &loaded, error));
            if (loaded)
                return MORAINE_OK;
        } else {
            if (!goes_on)
                wind_back(lanes, lane, 0);
            return MORAINE_OK;
        }
    }
}

void mr_slots_stats(mr_slots *lanes, moraine_stats *stats) {
    release_written(lanes);
    stats->conversations = 0;
    for (const mr_snapshot *at = lanes->snapshots.list; at; at = at->next)
        stats->conversations += !at->extended;
    stats->cache_ram = lanes->snapshots.bytes;
    stats->cache_disk = lanes->disk ? mr_disk_cache_bytes(lanes->disk) : 0;
    if (lanes->plan->device)
        return;
    stats->ram_sequences = 0;
    EACH_LANE(lanes, lane) {
        stats->ram_sequences += mr_plan_sequence(lanes->plan, lane->seq.state->capacity);
    }
}
