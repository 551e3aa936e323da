#include "engine/lanes.h"

#include "base/hash.h"
#include "engine/archive.h"
#include "engine/plan_cards.h"

#include <stdlib.h>
#include <string.h>

enum {
    IDLE_SECONDS = 120,  /* after which only the latest idle lane keeps its memory from the experts */
    SPARE_TOKENS = 4096, /* a lane may hold this much more than twice what it needs */
    DISK_GAIN = 8,       /* an entry on disk is read if it saves more than one token in this many */
};

_Static_assert(MR_DECODE_ROWS + MR_IDLE_LANES < MR_MOST_TRACKS, "every job and idle lane has a track");

/* Visits each lane, which may be freed meanwhile. */
#define EACH_LANE(lanes, lane)                                                                               \
    for (mr_track **slot = (lanes)->snapshots.tracks; slot < (lanes)->snapshots.tracks + MR_MOST_TRACKS;     \
         slot++)                                                                                             \
        for (mr_lane * (lane) = (mr_lane *)*slot; (lane); (lane) = NULL)

static uint32_t suffix_mask(uint32_t max_context) {
    return mr_table_mask(max_context);
}

uint64_t mr_lane_measure(uint32_t max_context) {
    return sizeof(mr_lane) + mr_pages_of(max_context) * sizeof(mr_kv_page *) +
           max_context * sizeof(moraine_token) + (suffix_mask(max_context) + 1ULL) * sizeof(uint32_t);
}

/* ---- Giving lanes back ---- */

/* Hands the archive the snapshots on the lane's way that a later request is likely to start from. */
static void archive_lineage(mr_lanes *lanes, const mr_lane *lane) {
    if (!lanes->archive || !lane->proven || mr_salt_is_transient(lane->track.salt))
        return;
    mr_snapshots *snapshots = &lanes->snapshots;
    uint32_t known = 0, limit = lane->track.count;
    const mr_lookup lookup = mr_track_lookup(&lane->track);
    bool queued = false;
    for (mr_snapshot *at; (at = mr_snapshots_find(snapshots, &lookup, limit, &known));) {
        limit = at->count - 1;
        /* The disk evicts by last use, and sees none from RAM unless the snapshot is handed over again. An
         * order that is still waiting does not serve, if a newer one would evict what it writes. */
        const bool renew = at->purpose == MR_FOR_SHARING && (at->holders == 1 || queued);
        /* A file has no lookahead, which only a cut for sharing can do without. */
        if ((at->archived && !renew) || at->purpose == MR_FOR_EDITS ||
            (at->lookahead && at->purpose != MR_FOR_SHARING))
            continue;
        mr_snapshots_hold(at);
        at->archived = mr_snapshots_fill(snapshots, at, 0) && mr_archive_write(lanes->archive, at);
        queued |= at->archived;
        if (!at->archived)
            mr_snapshots_release(snapshots, at);
    }
}

static void release_written(mr_lanes *lanes) {
    for (mr_snapshot *written; lanes->archive && (written = mr_archive_collect(lanes->archive));)
        mr_snapshots_release(&lanes->snapshots, written);
}

static void remember_end(mr_lanes *lanes, mr_lane *lane) {
    if (!lane->spoilt)
        mr_snapshots_take(&lanes->snapshots, &lane->track, MR_FOR_NEXT_TURN, false);
    archive_lineage(lanes, lane);
}

static void free_lane(mr_lanes *lanes, mr_lane *lane) {
    mr_backend *backend = lanes->snapshots.backend;
    backend->ops->state_free(backend, lane->track.state);
    for (size_t i = 0; i < MR_MOST_TRACKS; i++)
        if (lanes->snapshots.tracks[i] == &lane->track)
            lanes->snapshots.tracks[i] = NULL;
    free(lane);
}

void mr_lanes_park(mr_lanes *lanes, mr_lane *lane) {
    remember_end(lanes, lane);
    mr_snapshots_vacate(&lanes->snapshots, &lane->track, 0);
    free_lane(lanes, lane);
}

bool mr_lanes_park_idle(mr_lanes *lanes) {
    mr_lane *oldest = NULL;
    EACH_LANE(lanes, lane) {
        if (!lane->busy && (!oldest || lane->idle_since < oldest->idle_since))
            oldest = lane;
    }
    if (oldest)
        mr_lanes_park(lanes, oldest);
    return oldest;
}

/* Beside the latest lane, the longest stays: it is the dearest to bring back after a side request. */
static void trim_idle(mr_lanes *lanes, const mr_lane *latest) {
    mr_lane *longest = NULL;
    EACH_LANE(lanes, lane) {
        if (!lane->busy && lane != latest && latest->idle_since - lane->idle_since < IDLE_SECONDS &&
            (!longest || lane->track.count > longest->track.count))
            longest = lane;
    }
    EACH_LANE(lanes, lane) {
        if (!lane->busy && lane != latest && lane != longest)
            mr_lanes_park(lanes, lane);
    }
}

void mr_lanes_rest(mr_lanes *lanes, mr_lane *lane) {
    release_written(lanes);
    lane->spoilt |= mr_salt_is_transient(lane->track.salt);
    if (!lanes->snapshots.budget || lane->spoilt || lane->track.count == 0) {
        mr_lanes_park(lanes, lane);
        return;
    }
    lane->busy = false;
    lane->claim = lane->track.state->capacity;
    lane->idle_since = mr_seconds();
    lane->untidy = true;
}

void mr_lanes_tidy(mr_lanes *lanes) {
    const mr_lane *latest = NULL;
    EACH_LANE(lanes, lane) {
        if (!lane->untidy)
            continue;
        lane->untidy = false;
        archive_lineage(lanes, lane);
        latest = latest && latest->idle_since > lane->idle_since ? latest : lane;
    }
    if (!latest)
        return;
    trim_idle(lanes, latest);
    mr_snapshots_prepare(&lanes->snapshots);
}

void mr_lanes_condemn(mr_lanes *lanes, mr_lane *lane) {
    lane->spoilt = true;
    lane->proven = false;
    const mr_lookup lookup = mr_track_lookup(&lane->track);
    mr_snapshots_forget(&lanes->snapshots, &lookup);
    if (lanes->archive)
        mr_archive_forget(lanes->archive, &lookup);
}

void mr_lanes_close(mr_lanes *lanes) {
    EACH_LANE(lanes, lane) {
        if (lanes->archive) {
            remember_end(lanes, lane);
            mr_archive_wait(lanes->archive);
            release_written(lanes);
        }
    }
    if (lanes->archive) {
        mr_archive_wait(lanes->archive);
        release_written(lanes);
        mr_archive_close(lanes->archive);
    }
    mr_snapshots_clear(&lanes->snapshots);
    EACH_LANE(lanes, lane) {
        free_lane(lanes, lane);
    }
}

/* ---- Room ---- */

/* Whether the plan has room for `tokens` in `lane`, which is NULL if new, beside the busy lanes and perhaps
 * the idle ones. A lane that is alone always has. */
static bool has_room_in(mr_lanes *lanes, const moraine_plan *plan, const mr_lane *lane, uint32_t tokens,
                        bool with_idle) {
    uint64_t borrowed = mr_plan_sequence(plan, tokens), pages = mr_pages_of(tokens);
    bool alone = true;
    EACH_LANE(lanes, other) {
        if (other != lane && (other->busy || with_idle)) {
            borrowed += mr_plan_sequence(plan, other->claim);
            pages += mr_pages_of(other->claim);
            alone = false;
        }
    }
    return alone || (borrowed <= plan->sequence_room &&
                     pages * MR_PAGE_TOKENS * plan->ram_per_token <= plan->ram_sequences);
}

static bool has_room(mr_lanes *lanes, const mr_lane *lane, uint32_t tokens, bool with_idle) {
    for (uint32_t card = 0; card < MR_MAX(lanes->plan->card_count, 1); card++)
        if (!has_room_in(lanes, mr_plan_of_card(lanes->plan, card), lane, tokens, with_idle))
            return false;
    return true;
}

static moraine_status make_room(mr_lanes *lanes, const mr_lane *lane, uint32_t tokens, moraine_error *error) {
    if (!has_room(lanes, lane, tokens, false))
        return mr_fail(error, MORAINE_ERROR_MEMORY, "other requests leave no room for %u tokens", tokens);
    while (!has_room(lanes, lane, tokens, true))
        mr_lanes_park_idle(lanes);
    return MORAINE_OK;
}

moraine_status mr_lanes_new_state(mr_lanes *lanes, mr_state **state, moraine_error *error) {
    mr_backend *backend = lanes->snapshots.backend;
    moraine_status status;
    do
        status = backend->ops->state_new(backend, state, error);
    while (status == MORAINE_ERROR_MEMORY && mr_lanes_park_idle(lanes));
    return status;
}

moraine_status mr_lanes_grow_state(mr_lanes *lanes, mr_state *state, uint32_t tokens, moraine_error *error) {
    mr_backend *backend = lanes->snapshots.backend;
    moraine_status status;
    do
        status = tokens > state->capacity ? backend->ops->state_reserve(backend, state, tokens, error)
                                          : MORAINE_OK;
    while (status == MORAINE_ERROR_MEMORY && mr_lanes_park_idle(lanes));
    return status;
}

moraine_status mr_lanes_reserve(mr_lanes *lanes, mr_lane *lane, uint32_t tokens, moraine_error *error) {
    if (mr_pages_of(tokens) > mr_pages_of(lane->claim))
        MR_TRY(make_room(lanes, lane, tokens, error));
    lane->claim = MR_MAX(lane->claim, tokens);
    return mr_lanes_grow_state(lanes, lane->track.state, tokens, error);
}

static moraine_status new_lane(mr_lanes *lanes, uint32_t tokens, mr_lane **made, moraine_error *error) {
    const uint32_t context = lanes->plan->max_context;
    mr_backend *backend = lanes->snapshots.backend;
    mr_state *state = NULL;
    MR_TRY(make_room(lanes, NULL, tokens, error));
    MR_TRY(mr_lanes_new_state(lanes, &state, error));
    mr_lane *lane = calloc(1, mr_lane_measure(context));
    if (!lane) {
        backend->ops->state_free(backend, state);
        return mr_fail_memory(error, "a conversation");
    }
    lane->track = (mr_track){.state = state, .pages = (mr_kv_page **)(lane + 1)};
    lane->track.tokens = (moraine_token *)(lane->track.pages + mr_pages_of(context));
    lane->suffix =
        (mr_suffix){.table = (uint32_t *)(lane->track.tokens + context), .mask = suffix_mask(context)};
    mr_track **slot = lanes->snapshots.tracks;
    while (*slot)
        slot++;
    *slot = &lane->track;
    *made = lane;
    return MORAINE_OK;
}

/* How many of the prompt's first `limit` tokens the lane starts with. */
static uint32_t shared_with(const mr_lane *lane, const mr_lookup *prompt, uint32_t limit) {
    return mr_digest_equal(lane->track.salt, prompt->salt)
               ? mr_common_prefix(lane->track.tokens, lane->track.count, prompt->tokens, limit)
               : 0;
}

static bool continues(const mr_lookup *prompt, const mr_lane *lane) {
    return shared_with(lane, prompt, prompt->count - 1) == lane->track.count &&
           mr_lookup_accepts(prompt, lane->track.count, mr_track_is_unaligned(&lane->track)) &&
           mr_lookup_follows(prompt, lane->track.count, lane->track.lookahead);
}

/* The tokens whose K/V the lane keeps if it loads a snapshot of the prompt's first `count`. */
static uint32_t kept_for(const mr_lane *lane, const mr_lookup *prompt, uint32_t count) {
    const uint32_t common = shared_with(lane, prompt, count);
    return common < count ? common - common % MR_PAGE_TOKENS : common;
}

/* The tokens of the lane that the prompt need not read or load. */
static uint32_t usable_in(const mr_lane *lane, const mr_lookup *prompt, const mr_snapshot *snapshot) {
    return continues(prompt, lane) ? lane->track.count
                                   : kept_for(lane, prompt, snapshot ? snapshot->count : 0);
}

/* The idle lane that the prompt continues, or whose last prompt it repeats, or most of whose K/V it can use.
 */
static mr_lane *closest_idle(mr_lanes *lanes, const mr_lookup *prompt) {
    uint32_t known = 0, most = 0;
    const mr_snapshot *snapshot = mr_snapshots_find(&lanes->snapshots, prompt, prompt->count - 1, &known);
    mr_lane *closest = NULL;
    EACH_LANE(lanes, lane) {
        const uint32_t usable = lane->busy ? 0 : usable_in(lane, prompt, snapshot);
        if (usable > most && (usable >= lane->track.asked || usable >= lane->track.count / 2)) {
            closest = lane;
            most = usable;
        }
    }
    return closest;
}

moraine_status mr_lanes_acquire(mr_lanes *lanes, const mr_lookup *prompt, mr_lane **lane,
                                moraine_error *error) {
    const uint32_t count = prompt->count;
    if (!has_room(lanes, NULL, count, false))
        return make_room(lanes, NULL, count, error);
    release_written(lanes);
    lanes->snapshots.clock++;
    mr_lane *chosen = closest_idle(lanes, prompt);
    if (chosen && has_room(lanes, chosen, MR_MAX(chosen->claim, count), false)) {
        chosen->busy = true;
        make_room(lanes, chosen, MR_MAX(chosen->claim, count), NULL);
    } else {
        MR_TRY(new_lane(lanes, count, &chosen, error));
        chosen->track.salt = prompt->salt;
        chosen->track.landmarks = prompt->landmarks;
    }
    chosen->busy = true;
    chosen->claim = MR_MAX(chosen->claim, count);
    *lane = chosen;
    return MORAINE_OK;
}

/* ---- Resuming ---- */

void mr_lanes_checkpoint(mr_lanes *lanes, mr_lane *lane, mr_purpose purpose) {
    release_written(lanes);
    mr_snapshots_take(&lanes->snapshots, &lane->track, purpose, purpose == MR_FOR_NEXT_TURN);
    lane->checkpointed = lane->track.count;
}

/* Leaves the lane only the K/V of `kept` tokens. Unless that is none, it is spoilt until it gets a
 * checkpoint. */
static void wind_back(mr_lanes *lanes, mr_lane *lane, uint32_t kept) {
    mr_backend *backend = lanes->snapshots.backend;
    mr_snapshots_vacate(&lanes->snapshots, &lane->track, kept);
    if (kept == 0 && (lane->track.count || lane->spoilt))
        backend->ops->state_clear(backend, lane->track.state);
    lane->track.count = lane->checkpointed = kept;
    lane->track.unaligned_from = 0;
    lane->track.lookahead = 0;
    if (lane->suffix.indexed > kept)
        mr_suffix_clear(&lane->suffix);
    lane->spoilt = kept > 0;
    lane->proven = false;
}

static void arrive(mr_lane *lane, const moraine_token *tokens, uint32_t count, bool unaligned) {
    memcpy(lane->track.tokens + lane->track.count, tokens + lane->track.count,
           (count - lane->track.count) * sizeof *tokens);
    lane->track.count = lane->checkpointed = count;
    lane->track.unaligned_from = unaligned ? count : 0;
    lane->spoilt = false;
}

/* The lane has the K/V of the snapshot's first `kept` tokens, and the snapshot's other pages are in RAM. */
static moraine_status load(mr_lanes *lanes, mr_lane *lane, mr_snapshot *snapshot, uint32_t kept,
                           moraine_error *error) {
    mr_backend *backend = lanes->snapshots.backend;
    mr_track *track = &lane->track;
    wind_back(lanes, lane, kept);
    lane->spoilt = true;
    MR_TRY(mr_lanes_reserve(lanes, lane, snapshot->count, error));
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
static moraine_status try_snapshot(mr_lanes *lanes, mr_lane *lane, mr_snapshot *snapshot,
                                   const mr_lookup *prompt, bool *loaded, moraine_error *error) {
    uint32_t kept = kept_for(lane, prompt, snapshot->count);
    if (lane->track.state->capacity > 2 * prompt->count + SPARE_TOKENS)
        kept = 0;
    mr_snapshots_hold(snapshot);
    *loaded = mr_snapshots_fill(&lanes->snapshots, snapshot, mr_pages_of(kept));
    moraine_status status = *loaded ? load(lanes, lane, snapshot, kept, error) : MORAINE_OK;
    mr_snapshots_release(&lanes->snapshots, snapshot);
    return status;
}

/* An entry that cannot be read leaves the lane spoilt, and is not found again. */
static moraine_status try_entry(mr_lanes *lanes, mr_lane *lane, mr_entry *entry, const moraine_token *tokens,
                                moraine_error *error) {
    const uint32_t count = entry->file->count;
    const bool unaligned = mr_entry_is_unaligned(entry->file);
    const mr_purpose purpose = unaligned ? MR_FOR_NEXT_TURN : entry->file->purpose;
    wind_back(lanes, lane, 0);
    MR_TRY(mr_lanes_reserve(lanes, lane, count, error));
    lane->spoilt = true;
    bool sound = false;
    MR_TRY(
        mr_archive_read(lanes->archive, entry, lanes->snapshots.backend, lane->track.state, &sound, error));
    if (sound) {
        arrive(lane, tokens, count, unaligned);
        mr_snapshots_take(&lanes->snapshots, &lane->track, purpose, false);
    }
    return MORAINE_OK;
}

moraine_status mr_lanes_resume(mr_lanes *lanes, mr_lane *lane, const mr_lookup *prompt, uint32_t *known,
                               moraine_error *error) {
    const uint32_t count = prompt->count;
    *known = 0;
    EACH_LANE(lanes, other) {
        uint32_t common = lanes->snapshots.budget ? shared_with(other, prompt, count) : 0;
        *known = MR_MAX(*known, common);
    }
    const mr_snapshot *best = mr_snapshots_find(&lanes->snapshots, prompt, count - 1, known);
    if (usable_in(lane, prompt, best) < MR_MIN(lane->track.count, lane->track.asked))
        remember_end(lanes, lane); /* more than an answer would be lost */

    struct mr_archive *archive = mr_salt_is_transient(prompt->salt) ? NULL : lanes->archive;
    for (uint32_t limit = count - 1;;) {
        bool goes_on = !lane->spoilt && continues(prompt, lane);
        uint32_t live = goes_on ? lane->track.count : 0;
        mr_snapshot *snapshot = mr_snapshots_find(&lanes->snapshots, prompt, limit, known);
        uint32_t in_ram = MR_MAX(live, snapshot ? snapshot->count : 0);
        mr_entry *entry = archive ? mr_archive_find(archive, prompt, count - 1, known) : NULL;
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

void mr_lanes_stats(mr_lanes *lanes, moraine_stats *stats) {
    release_written(lanes);
    stats->conversations = 0;
    for (const mr_snapshot *at = lanes->snapshots.list; at; at = at->next)
        stats->conversations += !at->extended;
    stats->cache_ram = lanes->snapshots.bytes;
    stats->cache_disk = lanes->archive ? mr_archive_bytes(lanes->archive) : 0;
    if (lanes->plan->device)
        return;
    stats->ram_sequences = 0;
    EACH_LANE(lanes, lane) {
        stats->ram_sequences += mr_plan_sequence(lanes->plan, lane->track.state->capacity);
    }
}
