/* The token masks of constrained decoding: which tokens keep a text within a grammar. Whatever the matcher
 * allows is valid UTF-8 and can be completed. Its time for a token and its memory are bounded: where a
 * grammar is too ambiguous for that, it allows less. */
#ifndef MR_GRAMMAR_MATCHER_H
#define MR_GRAMMAR_MATCHER_H

#include "grammar/grammar.h"
#include "grammar/vocab_trie.h"

typedef struct mr_matcher mr_matcher;

/* NULL without RAM. Running out of it later makes the matcher refuse what it should allow, and so fail for
 * good. */
mr_matcher *mr_matcher_new(void);
void mr_matcher_free(mr_matcher *matcher);
bool mr_matcher_failed(const mr_matcher *matcher);

/* Starts a text for `value`, leaving out the types `except`. All values given to one matcher must outlive it,
 * and it serves one vocabulary. */
void mr_matcher_start(mr_matcher *matcher, const mr_grammar_value *value, unsigned except);
/* False if the text has left the grammar. */
bool mr_matcher_accept(mr_matcher *matcher, mr_text bytes);
bool mr_matcher_complete(const mr_matcher *matcher);
/* Fills `mask` with a bit for each token. Added tokens are never allowed. If the work is cancelled
 * (base/work.h), the mask is incomplete, and the next call does not repeat what this one found. */
void mr_matcher_fill_mask(mr_matcher *matcher, const mr_vocab_trie *vocab, uint64_t *mask);

#endif
