/* A sequence's state on the CPU. The KV cache is a list of pages, so growing it moves nothing. */
#ifndef MR_BACKEND_CPU_STATE_H
#define MR_BACKEND_CPU_STATE_H

#include "backend/cpu/arena.h"

enum {
    MR_PAGE_BLOCKS = MR_PAGE_TOKENS / MR_INDEX_BLOCK,
    MR_DELTA_STATE = MR_DELTA_HEAD * MR_DELTA_HEAD,
    MR_DELTA_RING = MR_CONV_TAPS - 1,
    MR_NGRAM_RING = (MR_CONV_TAPS - 1) * MR_NGRAM,
    MR_SPECULATIVE_ROWS = MR_DECODE_ROWS - 1,
};

/* What the speculative rows of a sequence's last pass would leave in its state, if they are accepted. Each
 * array has MR_SPECULATIVE_ROWS rows. */
typedef struct mr_speculative_rows {
    uint32_t position, count;
    float *projected;   /* for each DeltaNet layer: rows of its history */
    float *ngram;       /* rows of that history */
    float *open_blocks; /* as they are after each row */
    float *streams;

    /* The DeltaNet's inputs, for each layer. Its states are large, so the accepted rows are replayed into
     * them only when they are next read. */
    float *convolved, *alpha, *beta;
    uint32_t to_replay;
} mr_speculative_rows;

/* A convolution's history is a ring buffer: token t is in row t modulo the rows. */
typedef struct mr_cpu_state {
    mr_state base;
    mr_cpu_arena arena;

    /* A checkpoint is these, at the start of the arena. */
    float *delta;         /* [delta_layers][value_heads][MR_DELTA_STATE] */
    float *delta_history; /* [delta_layers][MR_DELTA_RING][channels] */
    float *ngram_history; /* [MR_NGRAM_RING][MR_HC_STREAMS * hidden_size], if there is a table */
    float *open_blocks;   /* [attention_layers][MR_INDEX_HEAD]: the sum of the open block's indexer keys */
    float *streams;       /* of the last token, if there is an MTP layer */
    size_t checkpoint_bytes;

    mr_speculative_rows speculative;
    float *draft_streams; /* of the last draft pass */

    /* For each attention layer a page has [kv_heads][2][MR_PAGE_TOKENS] heads and then its block keys, if the
     * model has an indexer. The MTP layer comes last, without block keys. */
    uint8_t **pages;
    size_t head_bytes; /* of a key or a value */
    size_t heads_bytes, layer_bytes, page_bytes;
} mr_cpu_state;

static inline uint32_t mr_delta_channels(const mr_dims *dims) {
    return (2 * dims->key_heads + dims->value_heads) * MR_DELTA_HEAD;
}

/* Fills all but `work`. */
void mr_cpu_state_measure(const mr_dims *dims, mr_cpu_kv_type type, mr_cpu_needs *needs);
moraine_status mr_cpu_state_new(const mr_dims *dims, mr_cpu_kv_type type, mr_state **state,
                                moraine_error *error);
void mr_cpu_state_free(mr_backend *backend, mr_state *base);
void mr_cpu_state_clear(mr_backend *backend, mr_state *base);
moraine_status mr_cpu_state_reserve(mr_backend *backend, mr_state *base, uint32_t tokens,
                                    moraine_error *error);
void mr_cpu_state_accept(mr_backend *backend, mr_state *base, uint32_t rows);
/* Writes `count` rows of `channels` values, the first of which is token `position`, to a history. */
void mr_ring_write(float *ring, uint32_t ring_rows, size_t channels, uint32_t position, const float *rows,
                   uint32_t count);

/* Within a page, consecutive blocks follow one another. */
static inline float *mr_cached_block_key(const mr_cpu_state *state, uint32_t kind_index, uint32_t block) {
    float *keys = (float *)(state->pages[block / MR_PAGE_BLOCKS] + kind_index * state->layer_bytes +
                            state->heads_bytes);
    return keys + (size_t)(block % MR_PAGE_BLOCKS) * MR_INDEX_HEAD;
}

/* So do the keys of consecutive tokens. */
static inline uint8_t *mr_cached_key(const mr_cpu_state *state, uint32_t kind_index, uint32_t head,
                                     uint32_t token) {
    uint8_t *heads = state->pages[token / MR_PAGE_TOKENS] + kind_index * state->layer_bytes;
    return heads + ((size_t)head * 2 * MR_PAGE_TOKENS + token % MR_PAGE_TOKENS) * state->head_bytes;
}

static inline uint8_t *mr_cached_value(const mr_cpu_state *state, uint32_t kind_index, uint32_t head,
                                       uint32_t token) {
    return mr_cached_key(state, kind_index, head, token) + MR_PAGE_TOKENS * state->head_bytes;
}

#endif
