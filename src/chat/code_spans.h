/* Tracking Markdown's code spans and fences. Inside them, a tag such as <tool_call> is quoted text. */
#ifndef MR_CHAT_CODE_SPANS_H
#define MR_CHAT_CODE_SPANS_H

#include <stdbool.h>
#include <stddef.h>

/* Start from all zeros. Lengths are of runs of backticks or tildes, and 0 for none. */
typedef struct mr_code_spans {
    size_t run, span, fence;
    char run_mark, fence_mark;
    bool line_begun, fence_on_this_line;
} mr_code_spans;

void mr_code_spans_take(mr_code_spans *code_spans, char byte);
bool mr_code_spans_in_code(mr_code_spans code_spans);
bool mr_code_spans_opens_span(mr_code_spans code_spans);

#endif
