/* The tokenizer's tokens: from id to bytes and back. */
#ifndef MR_FORMAT_VOCABULARY_H
#define MR_FORMAT_VOCABULARY_H

#include "base/text.h"
#include "format/gguf.h"

typedef struct mr_added_token {
    mr_text spelling;
    moraine_token id;
} mr_added_token;

typedef struct mr_vocabulary {
    uint32_t size;
    char *bytes;       /* the text of each token, and a zero byte */
    uint32_t *offsets; /* size + 1, into `bytes` */
    uint32_t *slots;   /* a hash table of the ordinary tokens */
    uint32_t slot_mask;
    moraine_token byte_tokens[256];
    mr_added_token *added;     /* by first byte, then the longest first */
    uint32_t added_start[257]; /* by first byte */
} mr_vocabulary;

/* `vocabulary` is all zeros, and needs freeing even after a failure. */
moraine_status mr_vocabulary_read(mr_vocabulary *vocabulary, const mr_gguf *gguf, moraine_error *error);
void mr_vocabulary_free(mr_vocabulary *vocabulary);

static inline mr_text mr_vocabulary_text(const mr_vocabulary *vocabulary, moraine_token token) {
    const uint32_t *offset = &vocabulary->offsets[token];
    return (mr_text){vocabulary->bytes + offset[0], offset[1] - offset[0] - 1};
}

enum { MR_FIND_BATCH = 96 };

/* The ordinary token with the bytes of each text, or -1. It takes up to MR_FIND_BATCH at once, so that their
 * cache misses overlap. */
void mr_vocabulary_find(const mr_vocabulary *vocabulary, const mr_text *texts, size_t count,
                        moraine_token *ids);
/* The longest added token that `text` starts with, or NULL. */
const mr_added_token *mr_vocabulary_match_added(const mr_vocabulary *vocabulary, mr_text text);

/* The file spells each byte of an ordinary token as a printable character, as GPT-2 does. This writes the
 * bytes to `bytes`, which has room for `spelling.length`, and sets `*count`. False if a character stands for
 * none. */
bool mr_decode_gpt2_bytes(mr_text spelling, char *bytes, size_t *count);

#endif
