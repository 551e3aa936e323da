/* The operations of a forward pass. A back end holds the activations of the pass: the streams R, and the
 * u and w of the last `read`. Operations cannot fail; what goes wrong in them is reported by `end`. */
#ifndef MR_BACKEND_BACKEND_H
#define MR_BACKEND_BACKEND_H

#include "backend/weights.h"

typedef struct mr_backend mr_backend;

/* One sequence's recurrent state and K/V cache. Each back end starts its own structure with this one. */
typedef struct mr_state {
    uint32_t capacity; /* tokens reserved */
} mr_state;

/* Consecutive rows that continue one sequence. A sequence has at most one segment in a batch. */
typedef struct mr_segment {
    mr_state *state;
    uint32_t first_row, rows;
    uint32_t position; /* tokens that the sequence has read before */
} mr_segment;

/* The MR_ROPE / 2 angles of one position. */
typedef struct mr_rotation {
    float cos[MR_ROPE / 2], sin[MR_ROPE / 2];
} mr_rotation;

typedef struct mr_batch {
    uint32_t rows, segment_count;
    const mr_segment *segments;
    const uint8_t *embeddings;          /* [rows] rows of the embedding, in its type */
    const uint8_t *ngram_rows;          /* [rows][ngram_heads] rows of the table, in its type */
    const mr_rotation *rotations;       /* [rows] */
    const mr_rotation *block_rotations; /* [rows]: of the block's first token, in rows that end a block */
    uint32_t logit_count;
    const uint32_t *logit_rows; /* ascending */
    void *user;
    /* Called for each of `logit_rows` in turn, at some time before `end` returns. */
    void (*on_logits)(void *user, uint32_t row, const float *logits);
} mr_batch;

typedef enum mr_mixer_role { MR_BEFORE_ATTENTION, MR_BEFORE_MOE } mr_mixer_role;

/* What tests may look at, or overwrite, between two operations. */
typedef enum mr_tap {
    MR_TAP_STREAMS,        /* f32 [rows][MR_STREAMS][width] */
    MR_TAP_INPUT,          /* f32 [rows][width]: u */
    MR_TAP_INJECT,         /* f32 [rows][MR_STREAMS]: w */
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

    /* Starts a pass; `batch` stays valid until `end`. A caller that will run the whole forward pass gives
     * `recorded`: if it comes back true, the back end replays an earlier pass and the caller goes straight
     * to `end`. Callers that use taps or single operations give NULL. */
    moraine_status (*begin)(mr_backend *backend, const mr_batch *batch, bool *recorded, moraine_error *error);
    void (*embed)(mr_backend *backend);                                    /* R = the embedding */
    void (*ngram)(mr_backend *backend);                                    /* R += Ngram(R) */
    void (*read)(mr_backend *backend, uint32_t layer, mr_mixer_role role); /* u, w = Read(R) */
    void (*delta)(mr_backend *backend, uint32_t layer);                    /* R += w Delta(u) */
    void (*attention)(mr_backend *backend, uint32_t layer);                /* R += w Attn(u) */
    void (*moe)(mr_backend *backend, uint32_t layer);                      /* R += w MoE(u) */
    void (*logits)(mr_backend *backend);                                   /* output . Read(R) */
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

/* Each back end starts its own structure with this one. */
struct mr_backend {
    const mr_backend_ops *ops;
    const mr_weights *weights;
    mr_profile *profile; /* if set, the back end adds its timings; changes only between passes */
    bool interrupted;    /* set when a pass fails for a passing reason, so that its caller may try again */
};

#endif
