/* The operations of a forward pass. A back end holds the activations of the pass: the streams R, and the
 * u and w of the last `read`. Operations cannot fail; what goes wrong in them is reported by `end`. */
#ifndef MR_BACKEND_BACKEND_H
#define MR_BACKEND_BACKEND_H

#include "backend/weights.h"

typedef struct mr_backend mr_backend;

enum {
    MR_PAGE_TOKENS = 256,  /* K/V is saved and loaded in pages of this many tokens */
    MR_MTP_WINDOW = 32768, /* the draft layer attends densely to at most this many latest tokens */
};

/* One sequence's recurrent state and K/V cache. Each back end starts its own structure with this one. */
typedef struct mr_state {
    uint32_t capacity; /* tokens reserved */
} mr_state;

/* Consecutive rows that continue one sequence. A sequence has at most one segment in a batch. */
typedef struct mr_segment {
    mr_state *state;
    uint32_t first_row, rows;
    uint32_t position; /* tokens that the sequence has read before */
    /* In a decode pass, this many of the last rows, never all, may be taken back: see `state_keep`. */
    uint32_t speculative;
    bool joint_rms; /* the draft layer takes one RMS over all streams, not one for each */
    bool chained;   /* in a draft pass: start from the streams of the sequence's last draft pass */
} mr_segment;

/* The MR_ROPE / 2 angles of one position. */
typedef struct mr_rope_angles {
    float cos[MR_ROPE / 2], sin[MR_ROPE / 2];
} mr_rope_angles;

/* The draft layer keeps the cell of (streams at token i, token i + 1) at position i + 1, so that a page of
 * K/V depends on no later token. Position 0 has no cell and is never attended to. A main pass ends by storing
 * the cells of all its rows. A draft pass runs the draft layer alone, with one row for each of its sequences:
 * the token that the sequence has not read yet, or a draft after that. It changes nothing that a main pass
 * reads. */
typedef struct mr_batch {
    bool draft; /* a draft pass, which has no n-gram rows */
    uint32_t rows, segment_count;
    const mr_segment *segments;
    const uint8_t *embeddings;        /* [rows] rows of the embedding, in its type */
    const float *vectors;             /* NULL, or [rows][width] in their place: some rows are a picture's */
    const uint8_t *ngram_rows;        /* [rows][ngram_heads] rows of the table, in its type */
    const mr_rope_angles *rope;       /* [rows] */
    const mr_rope_angles *block_rope; /* [rows]: of the block's first token, in rows that end a block */
    uint32_t logit_count;
    const uint32_t *logit_rows; /* ascending */
    void *user;
    /* Called for each of `logit_rows` in turn, at some time before `end` returns. */
    void (*on_logits)(void *user, uint32_t row, const float *logits);
} mr_batch;

typedef enum mr_hc_role { MR_BEFORE_ATTENTION, MR_BEFORE_MOE } mr_hc_role;

/* What tests may look at, or overwrite, between two operations. */
typedef enum mr_tap {
    MR_TAP_STREAMS,        /* f32 [rows][streams][width] */
    MR_TAP_INPUT,          /* f32 [rows][width]: u */
    MR_TAP_INJECT,         /* f32 [rows][streams]: w */
    MR_TAP_EXPERTS,        /* u32 [rows][experts_used] of the last `moe`, best first */
    MR_TAP_EXPERT_WEIGHTS, /* f32 [rows][experts_used] */
    MR_TAP_BLOCKS,         /* u32 [rows][index_blocks] of the last `attention`, ascending; defined in rows
                              that have more than index_blocks complete blocks */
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

    /* After a pass with tentative rows, before the state's next use: the first `rows` of them stand. */
    void (*state_accept)(mr_backend *backend, mr_state *state, uint32_t rows);

    /* These copy between a state and RAM, in the sizes of `mr_backend.saved`. A checkpoint is all but the
     * K/V. With the pages that cover its tokens, saved then or at any later time, it restores a state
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
     * `recorded`: if it comes back true, the back end replays an earlier pass and the caller goes straight
     * to `end`. Callers that use taps or single operations give NULL. */
    moraine_status (*begin)(mr_backend *backend, const mr_batch *batch, bool *recorded, moraine_error *error);
    void (*embed)(mr_backend *backend);                                   /* R = the embedding */
    void (*ngram)(mr_backend *backend);                                   /* R += Ngram(R) */
    void (*hc_pre)(mr_backend *backend, uint32_t layer, mr_hc_role role); /* u, w = Read(R) */
    void (*delta)(mr_backend *backend, uint32_t layer);                   /* R += w Delta(u) */
    void (*attention)(mr_backend *backend, uint32_t layer);               /* R += w Attn(u) */
    void (*moe)(mr_backend *backend, uint32_t layer);                     /* R += w MoE(u) */
    void (*steer)(mr_backend *backend, uint32_t layer); /* applies the layer's control vector to R */
    void (*logits)(mr_backend *backend);                /* output . Read(R) */
    /* R = the draft layer's input, from each row's token and the streams of the token before it. In a main
     * pass it follows `logits`, and the state keeps the streams that its next token will need. */
    void (*mtp_input)(mr_backend *backend);
    void (*mtp_store_kv)(mr_backend *backend); /* only the keys and values of the draft layer's Attn(u) */
    moraine_status (*end)(mr_backend *backend, moraine_error *error);

    void (*get)(mr_backend *backend, mr_tap tap, void *out);
    /* MR_TAP_STREAMS everywhere. On the CPU also MR_TAP_INPUT and MR_TAP_INJECT; and MR_TAP_EXPERTS, which
     * makes the next `moe` take those experts. */
    void (*set)(mr_backend *backend, mr_tap tap, const void *in);
} mr_backend_ops;

enum { MR_PROFILE_NAMES = 64 };

typedef struct mr_profile {
    size_t count;
    moraine_timing timings[MR_PROFILE_NAMES];
} mr_profile;

/* Adds one call. `name` is a string constant. */
void mr_profile_add(mr_profile *profile, const char *name, double seconds);

/* How a back end saves states. */
typedef struct mr_saved_format {
    uint64_t checkpoint_bytes, page_bytes;
    uint32_t
        layout; /* differs between back ends, K/V types and versions that cannot load each other's bytes */
} mr_saved_format;

/* Each back end starts its own structure with this one. */
struct mr_backend {
    const mr_backend_ops *ops;
    const mr_weights *weights;
    mr_saved_format saved;
    mr_profile *profile; /* if set, the back end adds its timings; changes only between passes */
    bool interrupted;    /* set when a pass fails for a passing reason, so that its caller may try again */
};

#endif
