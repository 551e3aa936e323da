/* Drafts from the context: what followed the last time that the latest tokens occurred. */
#ifndef MR_ENGINE_SUFFIX_H
#define MR_ENGINE_SUFFIX_H

#include "moraine.h"

enum { MR_SUFFIX_LEAST = 3, MR_SUFFIX_MOST = 64 }; /* tokens that a match has, and that are compared */

/* Start from zeros, with a table of `mask + 1` zeros. */
typedef struct mr_suffix {
    uint32_t *table, mask;
    uint32_t indexed; /* tokens; whoever changes one of them clears it */
    uint32_t offset;  /* from the last match to the end at that time */
} mr_suffix;

typedef struct mr_match {
    uint32_t next;   /* the position after it, which is before the end */
    uint32_t length; /* 0 if there is none */
} mr_match;

/* Entries of other tokens would make the drafts depend on them, and they may be another client's. */
void mr_suffix_clear(mr_suffix *suffix);
/* Takes constant time for each token since the last call. */
mr_match mr_suffix_match(mr_suffix *suffix, const moraine_token *tokens, uint32_t count);

#endif
