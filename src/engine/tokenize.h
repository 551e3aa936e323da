/* Tokenizing text that may be far too long. */
#ifndef MR_ENGINE_TOKENIZE_H
#define MR_ENGINE_TOKENIZE_H

#include "base/text.h"

/* As moraine_tokenize, but once `tokens` has more than `most` it may leave out the rest of the text. */
moraine_status mr_tokenize_within(const moraine_model *model, mr_text text, bool special, size_t most,
                                  moraine_tokens *tokens, moraine_error *error);

#endif
