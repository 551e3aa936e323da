/* The layout of all memory but the weights: a pass's buffers, a sequence's state, and the pinned RAM. Each
 * function allocates upward from `base`, so base 0 gives offsets, and `end` the size. */
#ifndef MR_BACKEND_GPU_LAYOUT_H
#define MR_BACKEND_GPU_LAYOUT_H

#include "backend/gpu/dense.h"

/* What the host writes for a pass, in pinned RAM and again in VRAM. */
typedef struct mr_input_layout {
    mr_address params, rows, rope, block_rope, embeddings, ngram_rows, end;
} mr_input_layout;

/* What a decode pass tells the host, likewise. */
typedef struct mr_report_layout {
    mr_address timed_out, layer_stats, picks, end;
} mr_report_layout;

/* The inputs of earlier tokens that a state keeps (mr_k_history): for the layers, the n-gram convolution and
 * the MTP layer. */
enum { MR_LAYER_INPUTS, MR_NGRAM_INPUTS, MR_LAST_STREAMS, MR_HISTORIES };

typedef struct mr_history_layout {
    mr_k_history at;
    uint32_t tokens; /* the earlier tokens that a row needs */
} mr_history_layout;

/* The fixed part of a sequence's state, as offsets after its page table, and the sizes of a KV page. */
typedef struct mr_state_layout {
    uint32_t matrices, matrix_bytes, updates; /* of all DeltaNet heads, layer after layer */
    /* MR_LAYER_INPUTS has the convolutions' channels of all DeltaNet layers, then all indexers' keys. */
    mr_history_layout histories[MR_HISTORIES];
    uint32_t mtp_streams; /* R at the end of the latest draft pass */
    uint64_t block_keys;  /* the indexer's, of all pages, with KV offload; all else ends here */
    uint64_t bytes;       /* a multiple of `vram_page_bytes`, so that pages can fill its gap in the pool */

    uint32_t kv_bytes;                        /* of one token's key and value, in one head */
    uint32_t layer_kv_bytes, layer_key_bytes; /* a layer's KV in a page, and its indexer's block keys */
    uint32_t page_kv_bytes, page_key_bytes;   /* the same for all layers */
    uint32_t vram_page_bytes;                 /* what a page takes of the pool */
    uint32_t max_vram_pages;                  /* for a sequence with KV offload; else 0 */
} mr_state_layout;

/* The buffers that decode and prefill both have. */
typedef struct mr_pass_buffers {
    mr_address inputs, streams, inject, projected, hc_partial;
    mr_address queries, index_queries, scores, blocks;
    uint64_t score_floats;
    mr_address vectors; /* of mr_batch, for the length of one operation */
} mr_pass_buffers;

typedef struct mr_decode_layout {
    mr_pass_buffers common;
    mr_k_activations input, inner; /* u; and the input of a block's output projection */
    mr_k_activations mtp_input;    /* one for each stream of a row */
    mr_address hc_scales, attention_partial, routing, hidden, results, shared_results;
    mr_address logits, logit_maxima; /* of a pass that gives top logits */
    mr_address expert_table, report, marks, end;
} mr_decode_layout;

typedef struct mr_prefill_layout {
    mr_pass_buffers common;
    mr_address normed, input; /* x16. Between hc_pre and hc_post, `normed` serves as the inner rows */
    uint32_t slice_columns;   /* that `y` and `hc_partial` have room for */
    mr_address quantized;     /* the input of the latest GEMM, as lines */
    mr_address y, hc_hidden, delta_chunks, block_masks, staged_kv, mtp_input;
    mr_address chosen, weights, slots, slot_rows, counts, first_slots;
    mr_address hidden, results, shared_hidden, shared_results, end;
} mr_prefill_layout;

/* Pinned RAM. */
typedef struct mr_host_layout {
    mr_address mailbox, inputs, report, expert_table, logits, top_logits;
    mr_address counts, first_slots, marks, cpu_in, cpu_out;
    mr_address streams;                     /* of a pipeline stage: its input, and later its output */
    mr_address staging, staging_bytes, end; /* see mr_staging */
} mr_host_layout;

static inline uint32_t mr_score_stride(uint32_t tokens) {
    return (uint32_t)mr_round_up(tokens / MR_INDEX_BLOCK + 1, 4);
}

static inline uint64_t mr_stream_bytes(const mr_dims *dims, uint32_t rows) {
    return sizeof(float) * rows * dims->hc_count * mr_padded(dims->hidden_size);
}

static inline uint32_t mr_delta_channels(const mr_dims *dims) {
    return (2 * dims->key_heads + dims->value_heads) * MR_DELTA_HEAD;
}

/* In prefill, rows with at most this many tokens may attend densely, under a mask of their selected blocks.
 * That multiplies up to three times as many keys, but neighbouring rows share the reading of them. */
static inline uint32_t mr_masked_tokens(const mr_dims *dims) {
    return (uint32_t)mr_round_up(3ULL * dims->index_blocks, 128) * MR_INDEX_BLOCK;
}

static inline uint32_t mr_mask_words(const mr_dims *dims) {
    return mr_masked_tokens(dims) / MR_INDEX_BLOCK / 32;
}

/* How many keys `rows` rows attend to in all, in a long context. */
static inline uint64_t mr_tokens_read(const mr_dims *dims, uint32_t rows) {
    return (uint64_t)rows * (dims->index_heads ? dims->index_blocks * MR_INDEX_BLOCK : dims->context);
}

mr_input_layout mr_lay_out_inputs(const mr_weights *weights, uint32_t rows, mr_address base);
mr_report_layout mr_lay_out_report(const mr_dims *dims, uint32_t rows, mr_address base);
mr_state_layout mr_lay_out_state(const mr_dims *dims, const mr_gpu_limits *limits);
mr_saved_format mr_saved_format_of(const mr_dims *dims, const mr_state_layout *state);
mr_decode_layout mr_lay_out_decode(const mr_weights *weights, const mr_dense_sizes *sizes,
                                   uint32_t max_context, mr_address base);
/* For `row_count` rows that reach no further than `context`, with `staged_bytes` of KV staged from RAM. */
mr_prefill_layout mr_lay_out_prefill(const mr_weights *weights, const mr_dense_sizes *sizes,
                                     uint32_t row_count, uint32_t context, uint64_t staged_bytes,
                                     mr_address base);
mr_host_layout mr_lay_out_host(const mr_weights *weights, const mr_state_layout *state, uint32_t max_rows);

#endif
