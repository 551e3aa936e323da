/* "Did you mean ...?": finds the known name closest to a mistyped one. */
#ifndef MR_CLI_OPTIONS_SUGGEST_H
#define MR_CLI_OPTIONS_SUGGEST_H

#include "base/text.h"

/* Start with only `typed` set. */
typedef struct mr_suggestion {
    mr_text typed;
    const char *best; /* NULL while no candidate is near */
    size_t distance;
    char text[256];
} mr_suggestion;

void mr_suggestion_consider(mr_suggestion *suggestion, const char *candidate);
/* "; did you mean 'NAME'?", or nothing. */
const char *mr_suggestion_text(mr_suggestion *suggestion);

#endif
