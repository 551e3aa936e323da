/* A model's vocabulary as a trie of bytes, for finding the tokens that a grammar allows. Make one for each
 * model: it takes a fraction of a second. It never changes, so threads may share it. */
#ifndef MR_GRAMMAR_VOCAB_TRIE_H
#define MR_GRAMMAR_VOCAB_TRIE_H

#include "base/text.h"

typedef struct mr_vocab_trie mr_vocab_trie;

/* `model` must outlive it. */
moraine_status mr_vocab_trie_new(const moraine_model *model, mr_vocab_trie **vocab, moraine_error *error);
void mr_vocab_trie_free(mr_vocab_trie *vocab);

static inline mr_text mr_token_text(const moraine_model *model, moraine_token token) {
    mr_text text;
    text.data = moraine_token_text(model, token, &text.length);
    return text;
}

#endif
