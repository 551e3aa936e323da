/* From token ids to a batch: embedding rows, n-gram rows from the disk, and rotations. */
#ifndef MR_MODEL_INPUTS_H
#define MR_MODEL_INPUTS_H

#include "backend/backend.h"
#include "model/model.h"

typedef struct mr_inputs mr_inputs;

/* Tokens `position` to `position + rows - 1` of a sequence. */
typedef struct mr_span {
    mr_state *state;
    const moraine_token *tokens; /* from the start of the sequence; all within the vocabulary */
    uint32_t position, rows;
    uint32_t logits;    /* this many of its last rows want logits */
    uint32_t upcoming;  /* tokens after the span that a later pass will read: fetched during this one */
    uint32_t tentative; /* these three are as in mr_segment */
    bool joint_rms, chained;
} mr_span;

/* The `heads` rows of the n-gram table for the token at `position`. */
void mr_ngram_rows(const mr_ngram_hash *hash, uint32_t heads, const moraine_token *tokens, uint32_t position,
                   uint32_t *rows);

/* The RAM that mr_inputs_new takes. */
uint64_t mr_inputs_measure(const mr_model *model, uint32_t max_rows);
moraine_status mr_inputs_new(const mr_model *model, uint32_t max_rows, mr_inputs **inputs,
                             moraine_error *error);
void mr_inputs_free(mr_inputs *inputs);
/* Fills all of `batch` but `user` and `on_logits`. It is valid until the next call. */
moraine_status mr_inputs_build(mr_inputs *inputs, const mr_span *spans, uint32_t span_count, mr_batch *batch,
                               moraine_error *error);
/* The same for a draft pass, whose spans have one row each: `tokens[position]` is the token that the sequence
 * has not read yet, or a draft after it. That position must be reserved too. */
moraine_status mr_inputs_build_draft(mr_inputs *inputs, const mr_span *spans, uint32_t span_count,
                                     mr_batch *batch, moraine_error *error);

#endif
