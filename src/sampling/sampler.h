/* Sampling the next token from a row of logits: the mask and the penalties, then temperature, top-k, top-p
 * and min-p, then a draw.
 *
 * The draw is the Gumbel-max trick, with noise that is a hash of the seed, the position and the token's id.
 * So the choice is a pure function of the arguments, and rows may be sampled in any order, or again. A
 * sampler is only scratch memory. */
#ifndef MR_SAMPLING_SAMPLER_H
#define MR_SAMPLING_SAMPLER_H

#include "backend/top_logits.h"
#include "backend/vocab_slices.h"
#include "base/thread_pool.h"

typedef struct mr_sampler mr_sampler;

/* Every token before the one being chosen. `count` is thus the position that keys the draw. */
typedef struct mr_sampler_context {
    const moraine_token *tokens; /* all within the vocabulary */
    size_t count;
    size_t prompt_count;     /* the tokens after these were generated */
    const uint64_t *allowed; /* what may follow them, as in moraine_request; NULL allows all */
    mr_slice_set skipped;    /* for mr_sampler_draft without a draft vocabulary: logits not to read; never the
                                last slice */
} mr_sampler_context;

/* `pool`, which may be NULL, shares the reading of a row. */
moraine_status mr_sampler_new(uint32_t vocabulary, mr_thread_pool *pool, mr_sampler **sampler,
                              moraine_error *error);
/* From now on, the logits of mr_sampler_draft are those of `tokens` alone, unless `count` is 0. They ascend,
 * and outlive the sampler. Called at most once. */
moraine_status mr_sampler_set_draft_vocabulary(mr_sampler *sampler, const moraine_token *tokens,
                                               uint32_t count, moraine_error *error);
void mr_sampler_free(mr_sampler *sampler);
/* `sampling` has passed mr_sampling_check, or is NULL for greedy. Ties go to the lower id. Fails with
 * MORAINE_ERROR_FORMAT if a logit is not finite, and with MORAINE_ERROR_ARGUMENT if no token is allowed. */
moraine_status mr_sampler_choose(mr_sampler *sampler, const moraine_sampling *sampling, const float *logits,
                                 const mr_sampler_context *context, moraine_token *token,
                                 moraine_error *error);
/* A draft from the MTP layer's logits, and its probability under them. It is drawn with the same noise as the
 * real token will be, so the two agree wherever the logits nearly do. False if a logit is not finite. */
bool mr_sampler_draft(mr_sampler *sampler, const moraine_sampling *sampling, const float *logits,
                      const mr_sampler_context *context, moraine_token *token, float *probability);

/* These two give the same results from a row's top logits. They return false, and change nothing, unless
 * those prove to hold the top-k that is left after the mask and the penalties. */
bool mr_sampler_choose_from_top(mr_sampler *sampler, const moraine_sampling *sampling,
                                const mr_top_logits *top, const mr_sampler_context *context,
                                moraine_token *token);
bool mr_sampler_draft_from_top(mr_sampler *sampler, const moraine_sampling *sampling,
                               const mr_top_logits *top, const mr_sampler_context *context,
                               moraine_token *token, float *probability);

#endif
