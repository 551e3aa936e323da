/* Which tokens the MTP layer scores for a sequence: those that its recent text makes likely. Pure.
 *
 * The output head is half the bytes of a draft. The vocabulary lists English and code, then Chinese, then
 * other languages, each roughly by frequency, so tokens with nearby ids are about equally likely in a text.
 * The model verifies every draft against the whole vocabulary, so this affects speed alone. */
#ifndef MR_SPECULATIVE_DRAFT_SLICES_H
#define MR_SPECULATIVE_DRAFT_SLICES_H

#include "backend/vocab_slices.h"
#include "moraine.h"

/* The slices that drafts after these tokens can skip. Never the lowest ids, which are the most frequent, or
 * the last slice, which has the special tokens. Negative tokens, a picture's, are ignored. */
mr_slice_set mr_draft_skipped_slices(uint32_t vocabulary, const moraine_token *tokens, uint32_t count);

#endif
