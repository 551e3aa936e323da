/* The CPU back end's internals: the activations of a pass, and what its operations share. The operations are
 * the same for every instruction set, and are batch-invariant: a row's result does not depend on the other
 * rows of the pass. */
#ifndef MR_BACKEND_CPU_PASS_H
#define MR_BACKEND_CPU_PASS_H

#include "backend/cpu/state.h"

enum { MR_LOGIT_ROWS = 24 }; /* rows that share one reading of the output head */

/* A row's sequence, and its place in it. */
typedef struct mr_cpu_row {
    const mr_segment *segment;
    mr_cpu_state *state;
    uint32_t position;
    uint32_t depth; /* rows of its segment before it */
} mr_cpu_row;

typedef struct mr_scored_block {
    float score;
    uint32_t block;
} mr_scored_block;

/* Each operation's own buffers, one row after another. They all overlay one another. */

typedef struct mr_hc_buffers {
    float *normed, *low, *gates;
    float *logits; /* [MR_LOGIT_ROWS] only */
} mr_hc_buffers;

typedef struct mr_ngram_buffers {
    float *rows, *keys, *values, *gated, *normed;
} mr_ngram_buffers;

typedef struct mr_delta_buffers {
    float *projected, *convolved, *gates, *alpha, *beta, *heads;
} mr_delta_buffers;

typedef struct mr_attention_buffers {
    float *queries, *keys, *values, *index_queries, *index_keys, *heads;
    mr_scored_block *heaps; /* [mr_cpu_heaps][index_blocks] */
} mr_attention_buffers;

typedef struct mr_moe_buffers {
    float *scores, *shared_score, *shared_gate, *shared_up;
    mr_expert_task *tasks; /* [experts] */
    uint32_t *pick_rows;   /* picks are ordered by expert */
    uint32_t *picks;       /* [rows][experts_used]: where each choice is in that order */
    float *pick_out;
} mr_moe_buffers;

typedef struct mr_cpu {
    mr_backend base;
    mr_dims dims;
    mr_cpu_kernels kernels;
    mr_cpu_kv_type kv_type;
    mr_thread_pool *pool;
    mr_cpu_experts *routed;
    uint32_t max_rows;
    mr_cpu_arena arena;
    mr_matrix draft_head; /* a copy in the arena; see mr_draft_head */

    const mr_batch *batch;
    const mr_layer *layer; /* of the operation in progress */
    mr_cpu_row *row_info;
    float *streams, *input, *inject; /* R, u, w */
    float *output;                   /* [rows][hidden_size]: the y of a block, for hc_post */
    uint32_t *experts, *blocks;
    float *expert_weights;
    bool experts_given;

    uint8_t *packed[MR_INPUT_FORMATS]; /* the inputs of a projection, in the int8 formats */
    uint8_t *scratch;
    size_t scratch_bytes; /* for each thread */

    mr_hc_buffers hc;
    mr_ngram_buffers ngram;
    mr_delta_buffers delta;
    mr_attention_buffers attention;
    mr_moe_buffers moe;
    float *pairs; /* mtp_input's: [rows][hc_count][2][hidden_size] */
} mr_cpu;

/* ---- Operations ---- */

void mr_cpu_embed(mr_cpu *cpu);
void mr_cpu_ngram(mr_cpu *cpu);
void mr_cpu_hc_pre(mr_cpu *cpu, const mr_hc *hc);
void mr_cpu_logits(mr_cpu *cpu);
/* These three work on `cpu->layer`, and leave their result in `cpu->output`. */
void mr_cpu_delta(mr_cpu *cpu);
void mr_cpu_attention(mr_cpu *cpu);
void mr_cpu_moe(mr_cpu *cpu);
/* R[c] += w[c] * output */
void mr_cpu_hc_post(mr_cpu *cpu);
void mr_cpu_steer(mr_cpu *cpu);
void mr_cpu_mtp_input(mr_cpu *cpu);
/* The part of mr_cpu_attention that fills the KV cache. */
void mr_cpu_store_kv(mr_cpu *cpu);
/* Keeps a draft pass's streams for the drafts that follow. */
void mr_cpu_keep_draft_streams(mr_cpu *cpu);

/* ---- Between passes ---- */

/* Replays the accepted speculative rows into the DeltaNet's states now, not in the next pass. */
void mr_cpu_delta_replay(mr_cpu *cpu, mr_cpu_state *state);

mr_saved_format mr_cpu_saved_format(const mr_dims *dims, mr_cpu_level level, mr_cpu_kv_type type);
moraine_status mr_cpu_checkpoint_save(mr_backend *backend, mr_state *base, void *to, moraine_error *error);
moraine_status mr_cpu_checkpoint_load(mr_backend *backend, mr_state *base, const void *from,
                                      moraine_error *error);
moraine_status mr_cpu_page_save(mr_backend *backend, mr_state *base, uint32_t page, void *to,
                                moraine_error *error);
moraine_status mr_cpu_page_load(mr_backend *backend, mr_state *base, uint32_t page, const void *from,
                                moraine_error *error);

/* ---- Parts of operations ---- */

void mr_cpu_embedding(const mr_cpu *cpu, uint32_t row, float *out);

typedef struct mr_cpu_projection {
    const mr_matrix *matrix;
    float *out; /* [rows][matrix->rows] */
} mr_cpu_projection;

enum { MR_MAX_PROJECTIONS = 5 };

/* Multiplies `rows` rows of `input` by each matrix, as one job. The matrices are equally wide, or empty. */
void mr_cpu_project(mr_cpu *cpu, const float *input, uint32_t rows, const mr_cpu_projection *projections,
                    uint32_t count);
/* The output head, but for the rows of the `skipped` slices. */
void mr_cpu_project_head(mr_cpu *cpu, const float *input, uint32_t rows, mr_cpu_projection head,
                         mr_slice_set skipped);

/* A causal convolution of each channel, whose taps are `stride` tokens apart. */
typedef struct mr_convolution {
    const float *taps;
    const float *input; /* [rows][channels] */
    size_t channels;
    uint32_t stride;
} mr_convolution;

/* out = silu(the convolution at `row`), with its sequence's history for tokens before the pass */
void mr_cpu_convolve(const mr_cpu *cpu, const mr_convolution *convolution, const float *history, uint32_t row,
                     float *out);
/* Moves the segment's last committed rows to its history and its speculative ones to `kept`, once all are
 * convolved. */
void mr_cpu_advance_history(const mr_convolution *convolution, const mr_segment *segment, float *history,
                            float *kept);

static inline uint32_t mr_committed_rows(const mr_segment *segment) {
    return segment->rows - segment->speculative;
}

/* Copies the segment's speculative rows from `rows`, which has `cols` values for each row of the pass. */
void mr_cpu_keep_speculative(const mr_segment *segment, const float *rows, size_t cols, float *kept);

/* Makes the block keys that the pass completes, and selects each row's blocks. */
void mr_cpu_index(mr_cpu *cpu);
/* The most heaps that it needs. */
size_t mr_cpu_heaps(uint32_t rows, uint32_t threads);

/* Whether the token at `position` attends to some blocks only. */
static inline bool mr_cpu_selects(const mr_cpu *cpu, uint32_t position) {
    return cpu->layer->attention.sparse && (position + 1) / MR_INDEX_BLOCK > cpu->dims.index_blocks;
}

/* out = rmsnorm(x) * weights. `out` may be `x`. */
void mr_cpu_norm(const mr_cpu *cpu, const float *x, const float *weights, size_t count, float *out);
/* The same for each of the streams alone. */
void mr_cpu_norm_streams(const mr_cpu *cpu, const float *x, const float *weights, float *out);
void mr_cpu_rope(float *head, const mr_rope_angles *angles);

/* y += scale * x */
static inline void mr_add_scaled(float *restrict y, float scale, const float *restrict x, size_t count) {
    for (size_t i = 0; i < count; i++)
        y[i] += scale * x[i];
}

static inline void mr_scale(float *x, float scale, size_t count) {
    for (size_t i = 0; i < count; i++)
        x[i] *= scale;
}

static inline void *mr_cpu_scratch(const mr_cpu *cpu, uint32_t thread) {
    return cpu->scratch + thread * cpu->scratch_bytes;
}

/* Runs `item` for each row of the pass, with `cpu` as its context. */
static inline void mr_cpu_each_row(mr_cpu *cpu, mr_thread_pool_item *item) {
    mr_thread_pool_run(cpu->pool, cpu->batch->rows, item, cpu);
}

#endif
