/* Where everything but the weights lies. Each function carves its pieces from `base` on, so base 0 gives
 * offsets, and `end` the size. */
#ifndef MR_BACKEND_GPU_LAYOUT_H
#define MR_BACKEND_GPU_LAYOUT_H

#include "backend/gpu/dense.h"

enum { MR_MAX_MARKS = 8192 }; /* of a profiled pass */

/* What the host writes for a pass, in pinned RAM and again in VRAM. */
typedef struct mr_input_layout {
    mr_address params, rows, rope, block_rope, embeddings, ngram_rows, end;
} mr_input_layout;

/* What a decode pass tells the host, likewise. */
typedef struct mr_report_layout {
    mr_address timed_out, records, picks, end;
} mr_report_layout;

enum { MR_LAYER_INPUTS, MR_NGRAM_INPUTS, MR_LAST_STREAMS, MR_HISTORIES };

typedef struct mr_history_layout {
    mr_k_history at;
    uint32_t tokens; /* the tokens that a row needs */
} mr_history_layout;

typedef struct mr_state_layout {
    uint32_t matrices, matrix_bytes, updates; /* of all DeltaNet heads, layer after layer */
    /* MR_LAYER_INPUTS has the convolutions' channels of all DeltaNet layers, then all indexers' keys. */
    mr_history_layout histories[MR_HISTORIES];
    uint32_t mtp_streams;
    uint64_t block_keys; /* of all pages, if K/V is kept in RAM; all else ends here */
    uint64_t bytes;      /* a multiple of `frame_bytes`, so that pages can fill the place of a state */

    uint32_t kv_bytes, layer_kv_bytes, layer_key_bytes; /* the last two: a layer's parts of a page */
    uint32_t page_kv_bytes, page_key_bytes;             /* all layers' */
    uint32_t vram_page_bytes;                           /* what a page takes of the pool */
    uint32_t max_vram_pages; /* the most pages in VRAM; 0 unless K/V is kept in RAM */
} mr_state_layout;

/* The buffers that both kinds of pass have. */
typedef struct mr_pass_buffers {
    mr_address inputs, streams, inject, projected, hc_partial;
    mr_address queries, index_queries, scores, blocks;
    uint64_t score_floats;
    mr_address vectors; /* of mr_batch, for the length of one operation */
} mr_pass_buffers;

typedef struct mr_decode_layout {
    mr_pass_buffers common;
    mr_k_activations input, inner; /* u; and what an operation gives its last projection */
    mr_k_activations mtp_input;    /* one for each stream of a row */
    mr_address interleaved;        /* of `input` */
    mr_address hc_scales, attention_partial, routing, hidden, results, shared_results;
    mr_address expert_table, report, marks, end;
} mr_decode_layout;

typedef struct mr_prefill_layout {
    mr_pass_buffers common;
    mr_address normed, input; /* shorts. Between a `read` and its write, `normed` serves as the inner rows */
    uint32_t slice_columns;   /* that `y` and `mixer_partial` have room for */
    mr_address dequantized, y, hc_hidden, convolved, gates, staged_kv, mtp_input;
    mr_address chosen, weights, slots, slot_rows, counts, first_slots;
    mr_address hidden, results, shared_hidden, shared_results, end;
} mr_prefill_layout;

/* Pinned RAM. */
typedef struct mr_host_layout {
    mr_address mailbox, inputs, report, expert_table, logits, counts, first_slots, marks, cpu_in, cpu_out;
    mr_address streams; /* of a section: those that it starts from, then those that it ends with */
    mr_address staging, staging_bytes, end; /* two buffers that saved states pass through */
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

/* The tokens that `rows` rows read of a long context, counting each as often as it is read. */
static inline uint64_t mr_tokens_read(const mr_dims *dims, uint32_t rows) {
    return (uint64_t)rows * (dims->index_heads ? dims->index_blocks * MR_INDEX_BLOCK : dims->context);
}

mr_input_layout mr_lay_out_inputs(const mr_weights *weights, uint32_t rows, mr_address base);
mr_report_layout mr_lay_out_report(const mr_dims *dims, uint32_t rows, mr_address base);
mr_state_layout mr_lay_out_state(const mr_dims *dims, const mr_gpu_limits *limits);
mr_saved_format mr_saved_form_of(const mr_dims *dims, const mr_state_layout *state);
mr_decode_layout mr_lay_out_decode(const mr_weights *weights, const mr_dense_sizes *sizes,
                                   uint32_t max_context, mr_address base);
/* For `rows` rows that reach no further than `context`, and `staged_bytes` of cells. */
mr_prefill_layout mr_lay_out_prefill(const mr_weights *weights, const mr_dense_sizes *sizes,
                                     uint32_t row_count, uint32_t context, uint64_t staged_bytes,
                                     mr_address base);
mr_host_layout mr_lay_out_host(const mr_weights *weights, const mr_state_layout *state, uint32_t max_rows);

#endif
