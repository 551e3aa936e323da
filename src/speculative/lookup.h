/* Prompt lookup (n-gram drafting), for speculative decoding without a model: finds an earlier occurrence of
 * the sequence's last tokens, so that what followed there can be proposed as drafts. It pays when a reply
 * copies from its context, as in editing code. */
#ifndef MR_SPECULATIVE_LOOKUP_H
#define MR_SPECULATIVE_LOOKUP_H

#include "moraine.h"

enum { MR_LOOKUP_MIN_MATCH = 3, MR_LOOKUP_MAX_MATCH = 64 }; /* in tokens; no more are compared */

/* Start from zeros, with a table of `mask + 1` zeros. */
typedef struct mr_prompt_lookup {
    uint32_t *table, mask;
    uint32_t indexed; /* tokens; whoever changes one of them must clear the index */
    uint32_t offset;  /* from the last match to the end of the sequence at that time */
} mr_prompt_lookup;

typedef struct mr_lookup_match {
    uint32_t next;   /* the position after it, which is before the end */
    uint32_t length; /* 0 if there is none */
} mr_lookup_match;

/* Entries of other tokens would make the drafts depend on them, and they may be another client's. */
void mr_lookup_clear(mr_prompt_lookup *lookup);
/* Takes constant time for each token since the last call. */
mr_lookup_match mr_lookup_find(mr_prompt_lookup *lookup, const moraine_token *tokens, uint32_t count);

#endif
