/* Following Markdown's code spans and fences, where a tag is quoted and not meant. */
#ifndef MR_CHAT_QUOTING_H
#define MR_CHAT_QUOTING_H

#include <stdbool.h>
#include <stddef.h>

/* Start from all zeros. Lengths are of runs of backticks or tildes, and 0 for none. */
typedef struct mr_quoting {
    size_t run, span, fence;
    char run_mark, fence_mark;
    bool line_begun, fence_on_this_line;
} mr_quoting;

void mr_quoting_take(mr_quoting *quoting, char byte);
bool mr_quoting_in_code(mr_quoting quoting);
bool mr_quoting_opens_span(mr_quoting quoting);

#endif
