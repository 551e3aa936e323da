/* The layout of the vocabulary's trie.
 *
 * Most of a vocabulary is plain: short, and free of quotes, backslashes and control characters. Inside a
 * string all such tokens are allowed, so they come as ready masks and have a trie of their own, which a
 * matcher can then skip. Added tokens are in neither trie. */
#ifndef MR_GRAMMAR_TRIE_H
#define MR_GRAMMAR_TRIE_H

#include "grammar/vocab_trie.h"

enum { MR_PLAIN_CHARACTERS = 24, MR_TOKEN_BYTES = 255 };

typedef struct mr_trie_node {
    uint32_t after;      /* the first node that is not below this one */
    moraine_token token; /* that ends here, or -1 */
    uint8_t byte, depth; /* from 0 */
} mr_trie_node;

/* Each node comes before those below it. */
typedef struct mr_trie {
    mr_trie_node *nodes;
    uint32_t count;
} mr_trie;

struct mr_vocab_trie {
    const moraine_model *model;
    uint32_t vocabulary;
    size_t words; /* of a mask */
    mr_trie plain, other;
    /* [MR_PLAIN_CHARACTERS + 1][words]: the plain tokens of at most so many characters. */
    uint64_t *plain_masks;
};

/* For any list of texts. Empty ones are left out, and there is no model. */
moraine_status mr_vocab_trie_of(const mr_text *texts, uint32_t count, mr_vocab_trie **vocab,
                                moraine_error *error);

bool mr_token_is_added(const moraine_model *model, moraine_token token);

static inline void mr_mask_set(uint64_t *mask, moraine_token token) {
    mask[token / 64] |= (uint64_t)1 << token % 64;
}

#endif
