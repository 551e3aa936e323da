/* Where everything but the weights lies. Each function carves its pieces from `base` on, so base 0 gives
 * offsets, and `end` the size. */
#ifndef MR_BACKEND_GPU_LAYOUT_H
#define MR_BACKEND_GPU_LAYOUT_H

#include "backend/gpu/dense.h"

enum { MR_MAX_MARKS = 8192 }; /* of a profiled pass */

/* What the host writes for a pass, in pinned RAM and again in VRAM. */
typedef struct mr_input_layout {
    mr_address orders, rows, rotations, block_rotations, embeddings, ngram_rows, end;
} mr_input_layout;

/* What a decode pass tells the host, likewise. */
typedef struct mr_report_layout {
    mr_address timed_out, records, picks, end;
} mr_report_layout;

typedef struct mr_state_layout {
    uint64_t ngram_history;
    uint64_t delta, delta_history, delta_stride; /* of the first such layer, and from one to the next */
    uint64_t index_history, index_stride;
    uint64_t bytes;
    uint32_t page_block_keys, page_stride; /* within a layer's part of a page, and from one to the next */
    uint64_t page_bytes;
} mr_state_layout;

/* The buffers that both kinds of pass have. */
typedef struct mr_pass_buffers {
    mr_address inputs, streams, inject, projected, mixer_partial;
    mr_address queries, index_queries, scores, blocks;
    uint64_t score_floats;
} mr_pass_buffers;

typedef struct mr_decode_layout {
    mr_pass_buffers common;
    mr_k_vectors input, inner; /* u; and what an attention, a DeltaNet or the n-gram rows give a projection */
    mr_address woven;          /* of `input` */
    mr_address mixer_scales, attention_partial, routing, hidden, results, shared_results;
    mr_address table, report, marks, end;
} mr_decode_layout;

typedef struct mr_prompt_layout {
    mr_pass_buffers common;
    mr_address normed, input; /* shorts. Between a `read` and its write, `normed` serves as the inner rows */
    uint32_t slice_columns;   /* that `y` and `mixer_partial` have room for */
    mr_address expanded, y, mixer_hidden, mixed, gates;
    mr_address chosen, weights, slots, slot_rows, counts, first_slots;
    mr_address hidden, results, shared_hidden, shared_results, end;
} mr_prompt_layout;

/* Pinned RAM. */
typedef struct mr_host_layout {
    mr_address mailbox, inputs, report, table, logits, counts, first_slots, marks, cpu_in, cpu_out, end;
} mr_host_layout;

static inline uint32_t mr_score_stride(uint32_t tokens) {
    return (uint32_t)mr_round_up(tokens / MR_INDEX_BLOCK + 1, 4);
}

mr_input_layout mr_lay_out_inputs(const mr_weights *weights, uint32_t rows, mr_address base);
mr_report_layout mr_lay_out_report(const mr_dims *dims, uint32_t rows, mr_address base);
mr_state_layout mr_lay_out_state(const mr_dims *dims, uint32_t max_context);
mr_decode_layout mr_lay_out_decode(const mr_weights *weights, const mr_dense_sizes *sizes,
                                   uint32_t max_context, mr_address base);
/* For `rows` rows that reach no further than `context`. */
mr_prompt_layout mr_lay_out_prompt(const mr_weights *weights, const mr_dense_sizes *sizes, uint32_t row_count,
                                   uint32_t context, mr_address base);
mr_host_layout mr_lay_out_host(const mr_weights *weights, uint32_t max_rows);

#endif
