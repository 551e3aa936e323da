/* The prefix cache in RAM: states that earlier requests reached, so that a prompt which starts with the same
 * tokens skips their prefill.
 *
 * Most layers are recurrent, so the KV cache alone cannot resume a sequence. An entry, called a snapshot, is
 * a token prefix, a checkpoint of the recurrent state at its end, and the pages of KV cache (MR_PAGE_TOKENS
 * tokens each) that cover it. checkpoints.h decides where snapshots are taken and which are evicted;
 * disk_cache.h is the tier on disk.
 *
 * Pages are reference-counted, and shared by the snapshots of one conversation. They are copied lazily: a
 * page stays in the live sequence that computed it until that sequence is about to overwrite or free it, or
 * another sequence or the disk needs it. */
#ifndef MR_PREFIX_CACHE_SNAPSHOTS_H
#define MR_PREFIX_CACHE_SNAPSHOTS_H

#include "backend/backend.h"
#include "prefix_cache/checkpoints.h"
#include "prefix_cache/spares.h"

enum { MR_MAX_SEQ_STATES = 12, MR_MAX_SNAPSHOTS = 512 };

/* XXH3-128, high half first. */
typedef struct mr_digest {
    uint64_t high, low;
} mr_digest;

static inline bool mr_digest_equal(mr_digest a, mr_digest b) {
    return a.high == b.high && a.low == b.low;
}

/* A cache salt: only requests with the same salt share states. Zero is no salt. One without a high half is
 * transient: it belongs to a single `no_cache` job. */
typedef mr_digest mr_salt;

static inline bool mr_salt_is_transient(mr_salt salt) {
    return !salt.high && salt.low;
}

/* A prompt to look up. */
typedef struct mr_prefix_query {
    const moraine_token *tokens;
    uint32_t count;
    mr_salt salt;
    mr_boundary_tokens boundaries;
    uint32_t own; /* a position whose state this same sequence left; 0 for none */
} mr_prefix_query;

/* Whether the query may resume from a state of its first `position` tokens. An `unaligned` state ends inside
 * a message, at a point that a client chose. If any prompt could use it, then whether it got used would tell
 * that client whether it had guessed the next token of another client's prompt. */
static inline bool mr_query_accepts(const mr_prefix_query *query, uint32_t position, bool unaligned) {
    return !unaligned || position == query->own ||
           mr_is_boundary(query->boundaries, query->tokens, query->count, position);
}

/* A state in the middle of a prompt, as after a prefill chunk, is unaligned too. It serves only prompts that
 * continue as that one did up to the end of the page or message. `lookahead` is the hash of that
 * continuation; 0 serves all. */
static inline bool mr_query_follows(const mr_prefix_query *query, uint32_t position, uint64_t lookahead) {
    return !lookahead || position == query->count ||
           lookahead == mr_lookahead_hash(query->boundaries, query->tokens, query->count, position);
}

typedef struct mr_kv_page {
    uint32_t index, refs;
    void *bytes;      /* NULL while only a live sequence has the contents; immutable once set */
    mr_digest digest; /* zero until the disk cache's writer sets it */
} mr_kv_page;

typedef struct mr_snapshot {
    struct mr_snapshot *next;
    uint32_t count, refs; /* the list holds one reference */
    uint32_t gain;
    uint64_t used; /* the `clock` of its last use */
    mr_purpose purpose;
    bool extended; /* a longer snapshot continues it */
    bool on_disk, unaligned;
    uint64_t lookahead;
    mr_salt salt;
    void *checkpoint;
    moraine_token *tokens;
    mr_kv_page *pages[];
} mr_snapshot;

/* A live sequence: its state in the back end, and the `count` tokens that this has processed. Both arrays
 * have room for the whole context. */
typedef struct mr_seq_state {
    mr_state *state;
    uint32_t count;
    moraine_token *tokens;
    mr_kv_page **pages; /* the snapshots' pages that equal the state's own; otherwise NULL */
    mr_salt salt;
    mr_boundary_tokens boundaries;
    uint32_t prompt_tail;    /* the `tail` checkpoint position of the latest prompt */
    uint32_t unaligned_from; /* with this many tokens or more, the state is unaligned; 0 for never */
    uint64_t lookahead;
} mr_seq_state;

static inline bool mr_seq_is_unaligned(const mr_seq_state *seq) {
    return seq->unaligned_from && seq->count >= seq->unaligned_from;
}

static inline mr_prefix_query mr_seq_query(const mr_seq_state *seq) {
    return (mr_prefix_query){seq->tokens, seq->count, seq->salt, seq->boundaries, seq->prompt_tail};
}

/* Start from zeros, with `backend` and `budget`. */
typedef struct mr_snapshots {
    mr_backend *backend;
    uint64_t budget, bytes;
    uint64_t clock; /* counts requests */
    uint64_t taken; /* snapshots, ever */
    mr_snapshot *list;
    uint32_t count;
    mr_spares spares;                      /* counted in `bytes` */
    mr_seq_state *seqs[MR_MAX_SEQ_STATES]; /* every live sequence; unused entries are NULL */
} mr_snapshots;

static inline uint32_t mr_pages_of(uint32_t tokens) {
    return (uint32_t)mr_divide_up(tokens, MR_PAGE_TOKENS);
}

/* The RAM that a checkpoint or a page takes. They lie on huge pages, which fault in several times faster than
 * small ones. */
static inline uint64_t mr_snapshot_footprint(uint64_t bytes) {
    return mr_round_up(bytes, 2 * MR_MIB);
}

/* No snapshot may be held. */
void mr_snapshots_clear(mr_snapshots *s);
/* Sets the budget, and evicts the lowest-scoring snapshots until it is met or only held ones are left. */
void mr_snapshots_limit(mr_snapshots *s, uint64_t budget);
/* Takes a snapshot of `seq`, unless one exists or there is no room, and thins out the snapshots of its
 * prefixes. With `new_turn`, those no longer count as the end of the conversation. */
void mr_snapshots_take(mr_snapshots *s, mr_seq_state *seq, mr_purpose purpose, bool new_turn);
/* Starts to page in the memory for the next snapshots, as far as the budget has room. */
void mr_snapshots_prepare(mr_snapshots *s);
/* The longest snapshot of up to `limit` tokens that the query may resume from, or NULL. Raises `*known` to
 * the longest prefix that the query has in common with any. */
mr_snapshot *mr_snapshots_find(const mr_snapshots *s, const mr_prefix_query *query, uint32_t limit,
                               uint32_t *known);
/* Drops every snapshot that is a prefix of the query. */
void mr_snapshots_drop_prefixes(mr_snapshots *s, const mr_prefix_query *query);

/* A snapshot that is held is not freed. */
void mr_snapshots_hold(mr_snapshot *snapshot);
void mr_snapshots_release(mr_snapshots *s, mr_snapshot *snapshot);
/* Copies the pages of a held snapshot to RAM, from page `first` on. False if they do not fit. */
bool mr_snapshots_fill(mr_snapshots *s, mr_snapshot *snapshot, uint32_t first);
/* Copies to RAM, ahead of mr_snapshots_detach, the whole pages of `seq` that snapshots need. False if
 * `deadline` has come first. */
bool mr_snapshots_copy_out(mr_snapshots *s, mr_seq_state *seq, double deadline);
/* Before `seq` is cut to `kept` tokens: copies to RAM the pages that snapshots still need, or else drops
 * those snapshots. */
void mr_snapshots_detach(mr_snapshots *s, mr_seq_state *seq, uint32_t kept);

#endif
