/* Speculative decoding: a job's next tokens are drafted cheaply, and one pass of the model verifies them all.
 *
 * Drafts come from the model's MTP (multi-token prediction) layer, one step for each, and from prompt lookup
 * (speculative/lookup.h). speculative/tuner.h decides how many pay. The pass runs the job's last token and
 * its k drafts as k + 1 rows, and batch.c samples each row as it would without drafts. A draft is accepted if
 * it equals the token sampled from the row before; the first that does not ends the job's run. So a pass
 * yields 1 to k + 1 tokens, and drafts never change the output. The back end applies only accepted rows to
 * the recurrent state, so nothing has to be rolled back. */
#ifndef MR_ENGINE_SPECULATE_H
#define MR_ENGINE_SPECULATE_H

#include "engine/batch.h"

/* Gives drafts to those of `items` that are decoding, as far as it pays. */
void mr_speculate_propose(moraine_engine *engine, mr_batch_item *items, uint32_t count);
/* Updates the acceptance rates from the tokens that the pass sampled. */
void mr_speculate_learn(moraine_engine *engine, const mr_batch_item *item);
/* The slices of the vocabulary that MTP drafts after these tokens skip. None if the user gave a draft
 * vocabulary. */
mr_slice_set mr_speculate_skipped(const moraine_engine *engine, const moraine_token *tokens, uint32_t count);

#endif
