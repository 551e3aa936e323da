/* Writes GGUF files of any size. */
#ifndef MR_TESTS_FUZZ_WRITER_H
#define MR_TESTS_FUZZ_WRITER_H

#include "format/gguf_shard.h"
#include "fuzz.h"

void put_text(mr_buffer *out, mr_text text);
void put_start(mr_buffer *out, uint64_t tensors, uint64_t keys);
/* The value, or the elements, must follow. */
void put_key(mr_buffer *out, mr_text name, mr_gguf_type type);
void put_array(mr_buffer *out, mr_text name, mr_gguf_type type, uint64_t count);

enum { VOCABULARY_KEYS = 5 };
/* A token for each byte, and then one for each line of `tokens`: a digit for its type, and its spelling. */
void put_vocabulary(mr_buffer *out, mr_text tokens, mr_text merges);

#endif
