/* The conversation cache in RAM. A snapshot is a checkpoint with its tokens and its pages of K/V.
 *
 * Snapshots of one lineage share their pages. A page is not even copied while a live state still holds it:
 * that happens only when the state is about to lose it, or when another state or the disk needs it. */
#ifndef MR_PREFIX_CACHE_SNAPSHOTS_H
#define MR_PREFIX_CACHE_SNAPSHOTS_H

#include "backend/backend.h"
#include "prefix_cache/checkpoints.h"

enum { MR_MAX_SEQ_STATES = 12, MR_MAX_SNAPSHOTS = 512 };

/* XXH3-128, high half first. */
typedef struct mr_digest {
    uint64_t high, low;
} mr_digest;

static inline bool mr_digest_equal(mr_digest a, mr_digest b) {
    return a.high == b.high && a.low == b.low;
}

/* States are shared only under the same salt. Zero is none, and one without a high half is a single job's. */
typedef mr_digest mr_salt;

static inline bool mr_salt_is_transient(mr_salt salt) {
    return !salt.high && salt.low;
}

/* The tokens that a state is sought for. */
typedef struct mr_prefix_query {
    const moraine_token *tokens;
    uint32_t count;
    mr_salt salt;
    mr_boundary_tokens boundaries;
    uint32_t own; /* a position whose state these very tokens left; 0 for none */
} mr_prefix_query;

/* Whether the lookup may go on from a state of its first `position` tokens. One that is `unaligned` ends
 * inside a message, where a client chose: if any prompt could use it, its fate would tell that client whether
 * it had guessed the next token of another's. */
static inline bool mr_query_accepts(const mr_prefix_query *lookup, uint32_t position, bool unaligned) {
    return !unaligned || position == lookup->own ||
           mr_is_boundary(lookup->boundaries, lookup->tokens, lookup->count, position);
}

/* A state in the middle of a prompt, as after a chunk, is unaligned too. It serves the prompts that go on as
 * that one did to the end of the page or message, which is what `lookahead` is a hash of; 0 serves all. */
static inline bool mr_query_follows(const mr_prefix_query *lookup, uint32_t position, uint64_t lookahead) {
    return !lookahead || position == lookup->count ||
           lookahead == mr_lookahead_hash(lookup->boundaries, lookup->tokens, lookup->count, position);
}

typedef struct mr_kv_page {
    uint32_t index, refs;
    void *bytes;      /* NULL while only a track holds them; never changed afterwards */
    mr_digest digest; /* zero until the archive's thread sets it */
} mr_kv_page;

typedef struct mr_snapshot {
    struct mr_snapshot *next;
    uint32_t count, refs; /* the list is one holder */
    uint32_t gain;
    uint64_t used; /* by the clock of its mr_snapshots */
    mr_purpose purpose;
    bool extended; /* a longer one continues it */
    bool on_disk, unaligned;
    uint64_t lookahead;
    mr_salt salt;
    void *checkpoint;
    moraine_token *tokens;
    mr_kv_page *pages[];
} mr_snapshot;

/* A live state and what it has read. Both arrays have room for the whole context. */
typedef struct mr_seq_state {
    mr_state *state;
    uint32_t count;
    moraine_token *tokens;
    mr_kv_page **pages; /* those that snapshots use, and that stand for the state's own; otherwise NULL */
    mr_salt salt;
    mr_boundary_tokens boundaries;
    uint32_t prompt_tail;    /* where the tail of the latest prompt starts */
    uint32_t unaligned_from; /* with this many tokens or more, the state is unaligned; 0 for never */
    uint64_t lookahead;
} mr_seq_state;

static inline bool mr_seq_is_unaligned(const mr_seq_state *track) {
    return track->unaligned_from && track->count >= track->unaligned_from;
}

static inline mr_prefix_query mr_seq_query(const mr_seq_state *track) {
    return (mr_prefix_query){track->tokens, track->count, track->salt, track->boundaries, track->prompt_tail};
}

/* Start from zeros, with `backend` and `budget`. */
typedef struct mr_snapshots {
    mr_backend *backend;
    uint64_t budget, bytes;
    uint64_t clock; /* counts requests */
    uint64_t taken; /* snapshots, ever */
    mr_snapshot *list;
    uint32_t count;
    void *spare; /* a checkpoint's memory, counted in `bytes`, that is already paged in */
    mr_seq_state *seqs[MR_MAX_SEQ_STATES]; /* all that exist, or NULL */
} mr_snapshots;

static inline uint32_t mr_pages_of(uint32_t tokens) {
    return (uint32_t)mr_divide_up(tokens, MR_PAGE_TOKENS);
}

/* Of a checkpoint or a page. They lie on huge pages, which fault in several times faster than small ones. */
static inline uint64_t mr_snapshot_footprint(uint64_t bytes) {
    return mr_round_up(bytes, 2 * MR_MIB);
}

/* No snapshot may be held. */
void mr_snapshots_clear(mr_snapshots *s);
/* Sets the budget, and drops the least valuable snapshots until it is met or only held ones are left. */
void mr_snapshots_limit(mr_snapshots *s, uint64_t budget);
/* Takes a snapshot of `track`, unless there is one or no room, and thins those that lead up to it. With
 * `new_turn` they cease to be the conversation's end. */
void mr_snapshots_take(mr_snapshots *s, mr_seq_state *track, mr_purpose purpose, bool new_turn);
/* Pages in the memory for the next snapshot, if the budget has room. */
void mr_snapshots_prepare(mr_snapshots *s);
/* The longest, of up to `limit` tokens, that the lookup may go on from, or NULL. Raises `*known` to the
 * longest prefix that any shares. */
mr_snapshot *mr_snapshots_find(const mr_snapshots *s, const mr_prefix_query *lookup, uint32_t limit,
                               uint32_t *known);
/* Drops all that the lookup starts with. */
void mr_snapshots_drop_prefixes(mr_snapshots *s, const mr_prefix_query *lookup);

/* A snapshot that is held is not freed. */
void mr_snapshots_hold(mr_snapshot *snapshot);
void mr_snapshots_release(mr_snapshots *s, mr_snapshot *snapshot);
/* Copies the pages of a held snapshot to RAM, from page `first` on. False if they do not fit. */
bool mr_snapshots_fill(mr_snapshots *s, mr_snapshot *snapshot, uint32_t first);
/* Before `track` loses all but `kept` tokens: copies the pages that snapshots need, or else drops those. */
void mr_snapshots_detach(mr_snapshots *s, mr_seq_state *track, uint32_t kept);

#endif
