/* From token ids to a batch: embedding rows, n-gram rows from the disk, and RoPE angles. */
#ifndef MR_MODEL_INPUTS_H
#define MR_MODEL_INPUTS_H

#include "backend/backend.h"
#include "base/thread_pool.h"
#include "model/model.h"

typedef struct mr_inputs mr_inputs;

/* A picture in a sequence: `rows` by `columns` tokens from `first` on. Their ids are the picture token's, or
 * negative. It advances the RoPE position by its longer side only, so positions fall behind the count of
 * tokens. */
typedef struct mr_picture_span {
    uint32_t first, rows, columns;
    uint32_t rope_position; /* of its first token: see mr_rope_position_after */
    float *vectors;         /* [rows * columns][hidden_size], while a pass may read its tokens */
} mr_picture_span;

static inline uint32_t mr_picture_span_end(const mr_picture_span *picture) {
    return picture->first + picture->rows * picture->columns;
}

/* The RoPE position of text at `token`, if the last picture before it is `picture`, or NULL. */
static inline uint32_t mr_rope_position_after(const mr_picture_span *picture, uint32_t token) {
    return picture ? picture->rope_position + MR_MAX(picture->rows, picture->columns) + token -
                         mr_picture_span_end(picture)
                   : token;
}

/* Tokens `position` to `position + rows - 1` of a sequence. */
typedef struct mr_span {
    mr_state *state;
    const moraine_token *tokens; /* from the start of the sequence; all within the vocabulary */
    uint32_t position, rows;
    uint32_t logits;      /* this many of its last rows want logits */
    uint32_t upcoming;    /* tokens that a later pass will take: their n-gram rows are prefetched */
    uint32_t speculative; /* these three are as in mr_segment */
    bool joint_rms, chained;
    const mr_picture_span *pictures; /* all of the sequence's, in order */
    uint32_t picture_count;
} mr_span;

/* The `heads` rows of the n-gram table for the token x[t] at `position`. Half of the heads hash its bigram
 * and half its trigram, with the multipliers m:
 *
 *   h2 = x[t] m[0] xor x[t-1] m[1],  h3 = h2 xor x[t-2] m[2],  row = offsets[head] + h mod sizes[head]
 */
void mr_ngram_rows(const mr_ngram_hash *hash, uint32_t heads, const moraine_token *tokens, uint32_t position,
                   uint32_t *rows);

/* The RAM that mr_inputs_new takes. */
uint64_t mr_inputs_measure(const mr_model *model, uint32_t max_rows);
moraine_status mr_inputs_new(const mr_model *model, uint32_t max_rows, mr_inputs **inputs,
                             moraine_error *error);
void mr_inputs_free(mr_inputs *inputs);
/* Lets the threads of `pool` help to read the rows of decode passes. */
void mr_inputs_share(mr_inputs *inputs, mr_thread_pool *pool);
/* Fills all of `batch` but `skipped`, `user` and the callbacks. It is valid until the next call. */
moraine_status mr_inputs_build(mr_inputs *inputs, const mr_span *spans, uint32_t span_count, mr_batch *batch,
                               moraine_error *error);
/* The same in two steps, between which other threads read a prefill's n-gram rows. */
moraine_status mr_inputs_begin(mr_inputs *inputs, const mr_span *spans, uint32_t span_count, mr_batch *batch,
                               moraine_error *error);
moraine_status mr_inputs_finish(mr_inputs *inputs, const mr_span *spans, const mr_batch *batch,
                                moraine_error *error);
/* As mr_inputs_build, for a draft pass, whose spans have one row each: `tokens[position]` is the token that
 * is sampled but not yet in the state, or a draft after it. That position must be reserved too. */
moraine_status mr_inputs_build_draft(mr_inputs *inputs, const mr_span *spans, uint32_t span_count,
                                     mr_batch *batch, moraine_error *error);

#endif
