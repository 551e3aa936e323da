/* A sequence's state on the CPU. The K/V cache is a list of pages, so growing it moves nothing. */
#ifndef MR_BACKEND_CPU_STATE_H
#define MR_BACKEND_CPU_STATE_H

#include "backend/cpu/arena.h"

enum {
    MR_PAGE_BLOCKS = MR_PAGE_TOKENS / MR_INDEX_BLOCK,
    MR_DELTA_STATE = MR_DELTA_HEAD * MR_DELTA_HEAD,
};

/* A convolution's history is a ring: token t is in row t modulo the rows. */
typedef struct mr_cpu_state {
    mr_state base;
    mr_arena arena;
    float *delta;         /* [delta_layers][value_heads][MR_DELTA_STATE] */
    float *delta_history; /* [delta_layers][MR_CONV_TAPS - 1][channels] */
    float *ngram_history; /* [(MR_CONV_TAPS - 1) * MR_NGRAM][MR_STREAMS * width] */
    float *open_blocks;   /* [attention_layers][MR_INDEX_HEAD]: the sum of the open block's indexer keys */

    uint8_t **pages;   /* each [attention_layers] of: block keys, then [kv_heads][2][MR_PAGE_TOKENS] heads */
    size_t head_bytes; /* of a key or a value */
    size_t layer_bytes, page_bytes;
} mr_cpu_state;

static inline uint32_t mr_delta_channels(const mr_dims *dims) {
    return (2 * dims->key_heads + dims->value_heads) * MR_DELTA_HEAD;
}

/* Fills the two fields about sequences. */
void mr_cpu_state_measure(const mr_dims *dims, mr_type cache_type, mr_cpu_needs *needs);
moraine_status mr_cpu_state_new(const mr_dims *dims, mr_type cache_type, mr_state **state,
                                moraine_error *error);
void mr_cpu_state_free(mr_backend *backend, mr_state *base);
void mr_cpu_state_clear(mr_backend *backend, mr_state *base);
moraine_status mr_cpu_state_reserve(mr_backend *backend, mr_state *base, uint32_t tokens,
                                    moraine_error *error);

/* Within a page, consecutive blocks follow one another. */
static inline float *mr_cached_block_key(const mr_cpu_state *state, uint32_t slot, uint32_t block) {
    float *keys = (float *)(state->pages[block / MR_PAGE_BLOCKS] + slot * state->layer_bytes);
    return keys + (size_t)(block % MR_PAGE_BLOCKS) * MR_INDEX_HEAD;
}

/* So do the keys of consecutive tokens. */
static inline uint8_t *mr_cached_key(const mr_cpu_state *state, uint32_t slot, uint32_t head,
                                     uint32_t token) {
    uint8_t *heads = state->pages[token / MR_PAGE_TOKENS] + slot * state->layer_bytes +
                     sizeof(float[MR_PAGE_BLOCKS][MR_INDEX_HEAD]);
    return heads + ((size_t)head * 2 * MR_PAGE_TOKENS + token % MR_PAGE_TOKENS) * state->head_bytes;
}

static inline uint8_t *mr_cached_value(const mr_cpu_state *state, uint32_t slot, uint32_t head,
                                       uint32_t token) {
    return mr_cached_key(state, slot, head, token) + MR_PAGE_TOKENS * state->head_bytes;
}

#endif
