/* Drafts from the context: what followed the last time that the latest tokens occurred. */
#ifndef MR_SPECULATIVE_LOOKUP_H
#define MR_SPECULATIVE_LOOKUP_H

#include "moraine.h"

enum {
    MR_LOOKUP_MIN_MATCH = 3,
    MR_LOOKUP_MAX_MATCH = 64
}; /* tokens that a match has, and that are compared */

/* Start from zeros, with a table of `mask + 1` zeros. */
typedef struct mr_prompt_lookup {
    uint32_t *table, mask;
    uint32_t indexed; /* tokens; whoever changes one of them clears it */
    uint32_t offset;  /* from the last match to the end at that time */
} mr_prompt_lookup;

typedef struct mr_lookup_match {
    uint32_t next;   /* the position after it, which is before the end */
    uint32_t length; /* 0 if there is none */
} mr_lookup_match;

/* Entries of other tokens would make the drafts depend on them, and they may be another client's. */
void mr_lookup_clear(mr_prompt_lookup *suffix);
/* Takes constant time for each token since the last call. */
mr_lookup_match mr_lookup_find(mr_prompt_lookup *suffix, const moraine_token *tokens, uint32_t count);

#endif
