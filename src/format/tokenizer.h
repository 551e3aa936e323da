/* Qwen's byte-level BPE tokenizer, built from a GGUF's metadata. It never changes once built, so threads may
 * share it. */
#ifndef MR_FORMAT_TOKENIZER_H
#define MR_FORMAT_TOKENIZER_H

#include "base/error.h"

typedef struct mr_gguf mr_gguf;
typedef struct mr_tokenizer mr_tokenizer;

/* Keeps no reference to `gguf`. */
moraine_status mr_tokenizer_new(const mr_gguf *gguf, mr_tokenizer **tokenizer, moraine_error *error);
void mr_tokenizer_free(mr_tokenizer *tokenizer);

/* As moraine_tokenize. Bytes that are not UTF-8 become the tokens of those bytes. Time and memory are linear
 * in `length`. A failure appends nothing. */
moraine_status mr_tokenizer_encode(const mr_tokenizer *tokenizer, const char *text, size_t length,
                                   bool special, moraine_tokens *tokens, moraine_error *error);
/* The same, but once `tokens` has more than `max` it may leave out the rest of the text. */
moraine_status mr_tokenizer_encode_within(const mr_tokenizer *tokenizer, const char *text, size_t length,
                                          bool special, size_t max, moraine_tokens *tokens,
                                          moraine_error *error);
/* As moraine_token_text. Never NULL; a zero byte follows the text. */
const char *mr_tokenizer_text(const mr_tokenizer *tokenizer, moraine_token token, size_t *length);
/* As moraine_token_find. */
moraine_token mr_tokenizer_find(const mr_tokenizer *tokenizer, const char *spelling);
/* Whether `token` ends an answer: the file's end tokens (eos, eot, eom), <|im_end|> or <|endoftext|>. */
bool mr_tokenizer_is_stop(const mr_tokenizer *tokenizer, moraine_token token);

#endif
