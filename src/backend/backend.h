/* The interface between the forward pass (model/forward.c) and a back end, CPU or GPU: a table of operations.
 *
 * A pass takes a batch of rows, one for each token. The back end holds its activations:
 *
 *   R  [rows][hc_count][hidden_size]  the residual streams
 *   u  [rows][hidden_size]            the input of the next block, from the last `hc_pre`
 *   w  [rows][hc_count]               the weight of that block's output in each stream
 *
 * Operations cannot fail; `end` reports what went wrong in them. The files of backend/cpu/ have their
 * equations. */
#ifndef MR_BACKEND_BACKEND_H
#define MR_BACKEND_BACKEND_H

#include "backend/top_logits.h"
#include "backend/vocab_slices.h"
#include "backend/weights.h"

typedef struct mr_backend mr_backend;

enum {
    MR_PAGE_TOKENS = 256,  /* the KV cache is saved and loaded in pages of this many tokens */
    MR_MTP_WINDOW = 32768, /* the MTP layer attends densely to at most this many latest tokens */
};

/* One sequence's recurrent state and KV cache. Each back end starts its own structure with this one. */
typedef struct mr_state {
    uint32_t capacity; /* tokens reserved */
} mr_state;

/* Consecutive rows that continue one sequence. A sequence has at most one segment in a batch. */
typedef struct mr_segment {
    mr_state *state;
    uint32_t first_row, rows;
    uint32_t position; /* tokens already in the state */
    /* This many of the last rows, never all and fewer than MR_DECODE_ROWS, enter the state only if
     * `state_accept` says so. They are drafts, or the rows behind a checkpoint. The others are committed. */
    uint32_t speculative;
    bool joint_rms; /* `mtp_input` takes one RMS over all streams, not one for each */
    bool chained;   /* in a draft pass: start from the streams of the sequence's last draft pass */
} mr_segment;

/* RoPE at one position: the cosine and sine of each angle (model/rope.h). */
typedef struct mr_rope_angles {
    float cos[MR_ROPE / 2], sin[MR_ROPE / 2];
} mr_rope_angles;

/* The rows of one pass. A main pass, prefill or decode, runs the model, and ends by storing the MTP layer's
 * keys and values for all its rows. A draft pass runs the MTP layer alone (model/mtp.h), with one row for
 * each of its sequences: the token that is sampled but not yet in the state, or a draft after that. It
 * changes nothing that a main pass reads. */
typedef struct mr_batch {
    bool draft; /* a draft pass, which has no n-gram rows */
    uint32_t rows, segment_count;
    const mr_segment *segments;
    const uint8_t *embeddings;        /* [rows] rows of the embedding, in its type */
    const float *vectors;             /* NULL, or [rows][hidden_size] instead, if some are a picture's */
    const uint8_t *ngram_rows;        /* [rows][ngram_heads] rows of the table, in its type */
    const mr_rope_angles *rope;       /* [rows] */
    const mr_rope_angles *block_rope; /* [rows]: of the indexer block's first token, in rows that end one */
    uint32_t logit_count;
    const uint32_t *logit_rows; /* ascending */
    /* In a draft pass without a draft vocabulary: the logits of these slices are left undefined. */
    mr_slice_set skipped;
    void *user;
    /* Called for each of `logit_rows` in turn, at some time before `end` returns. */
    void (*on_logits)(void *user, uint32_t row, const float *logits);
    /* If set, a back end may call this first, and then calls `on_logits` for the row only if it returns
     * false. */
    bool (*on_top_logits)(void *user, uint32_t row, const mr_top_logits *top);
    /* If set, `ngram_rows` is undefined until mr_forward has called this: after `begin`, and before `ngram`
     * if that runs. A back end may thus start on the first layer while they come from the disk. */
    void (*read_ngram_rows)(void *user);
} mr_batch;

/* Which of a layer's two hyper-connections. */
typedef enum mr_hc_role { MR_BEFORE_ATTENTION, MR_BEFORE_MOE } mr_hc_role;

/* What tests may look at, or overwrite, between two operations. */
typedef enum mr_tap {
    MR_TAP_STREAMS,        /* f32 [rows][hc_count][hidden_size] */
    MR_TAP_INPUT,          /* f32 [rows][hidden_size]: u */
    MR_TAP_INJECT,         /* f32 [rows][hc_count]: w */
    MR_TAP_EXPERTS,        /* u32 [rows][experts_used] of the last `moe`, best first */
    MR_TAP_EXPERT_WEIGHTS, /* f32 [rows][experts_used] */
    MR_TAP_BLOCKS, /* u32 [rows][index_blocks] of the last `attention`, ascending; defined in rows that have
                      more than index_blocks complete blocks */
} mr_tap;

typedef struct mr_backend_ops {
    void (*free)(mr_backend *backend);

    moraine_status (*state_new)(mr_backend *backend, mr_state **state, moraine_error *error);
    void (*state_free)(mr_backend *backend, mr_state *state);
    /* Back to zero tokens; gives up what was reserved. */
    void (*state_clear)(mr_backend *backend, mr_state *state);
    /* Makes room for `tokens` in all. A failure changes nothing. */
    moraine_status (*state_reserve)(mr_backend *backend, mr_state *state, uint32_t tokens,
                                    moraine_error *error);

    /* Commits the first `rows` speculative rows of the last pass, and drops the rest. Comes before the
     * state's next use. */
    void (*state_accept)(mr_backend *backend, mr_state *state, uint32_t rows);

    /* These copy between a state and RAM, in the sizes of `mr_backend.saved`. A checkpoint is all but the KV
     * cache. With the pages that cover its tokens, saved then or at any later time, it restores a state
     * exactly. A page must be reserved, and what it holds past the sequence's end is arbitrary and never
     * matters. */
    moraine_status (*checkpoint_save)(mr_backend *backend, mr_state *state, void *to, moraine_error *error);
    moraine_status (*checkpoint_load)(mr_backend *backend, mr_state *state, const void *from,
                                      moraine_error *error);
    moraine_status (*page_save)(mr_backend *backend, mr_state *state, uint32_t page, void *to,
                                moraine_error *error);
    moraine_status (*page_load)(mr_backend *backend, mr_state *state, uint32_t page, const void *from,
                                moraine_error *error);

    /* Starts a pass; `batch` stays valid until `end`. A caller that will run the whole forward pass gives
     * `replayed`: if it comes back true, the back end runs the pass by itself, as from a captured graph, and
     * the caller goes straight to `end`. Callers that use taps or single operations give NULL. */
    moraine_status (*begin)(mr_backend *backend, const mr_batch *batch, bool *replayed, moraine_error *error);
    void (*embed)(mr_backend *backend);                                   /* R[c] = embedding[token] */
    void (*ngram)(mr_backend *backend);                                   /* R += Ngram(R) */
    void (*hc_pre)(mr_backend *backend, uint32_t layer, mr_hc_role role); /* u, w from R */
    void (*delta)(mr_backend *backend, uint32_t layer);     /* R[c] += w[c] * GatedDeltaNet(u) */
    void (*attention)(mr_backend *backend, uint32_t layer); /* R[c] += w[c] * Attention(u) */
    void (*moe)(mr_backend *backend, uint32_t layer);       /* R[c] += w[c] * MoE(u) */
    void (*steer)(mr_backend *backend, uint32_t layer);     /* applies the layer's control vector to R */
    void (*logits)(mr_backend *backend);                    /* output . u, for the u of `output_hc` */
    /* R = the MTP layer's input, from each row's token and the streams of the token before it. In a main pass
     * it follows `logits`, and the state keeps the streams that its next token will need. */
    void (*mtp_input)(mr_backend *backend);
    void (*mtp_store_kv)(mr_backend *backend); /* only the KV write of the MTP layer's attention */
    moraine_status (*end)(mr_backend *backend, moraine_error *error);

    void (*get)(mr_backend *backend, mr_tap tap, void *out);
    /* MR_TAP_STREAMS everywhere. On the CPU also MR_TAP_INPUT and MR_TAP_INJECT; and MR_TAP_EXPERTS, which
     * makes the next `moe` take those experts. */
    void (*set)(mr_backend *backend, mr_tap tap, const void *in);
} mr_backend_ops;

enum { MR_PROFILE_NAMES = 64 };

/* Time by operation, for `moraine bench --profile`. */
typedef struct mr_profile {
    size_t count;
    moraine_timing timings[MR_PROFILE_NAMES];
} mr_profile;

/* Adds one call. `name` is a string constant. */
void mr_profile_add(mr_profile *profile, const char *name, double seconds);

/* How a back end saves states. */
typedef struct mr_saved_format {
    uint64_t checkpoint_bytes, page_bytes;
    /* Differs between back ends, KV types and versions that cannot load each other's bytes. */
    uint32_t layout;
} mr_saved_format;

/* Each back end starts its own structure with this one. */
struct mr_backend {
    const mr_backend_ops *ops;
    const mr_weights *weights;
    mr_saved_format saved;
    mr_profile *profile; /* if set, the back end adds its timings; changes only between passes */
    bool interrupted;    /* set when a pass fails for a transient reason, so that its caller may retry */
};

#endif
