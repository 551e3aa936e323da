/* Matching runs of backticks and tildes. */
#include "chat/code_spans.h"

/* Fences close more easily than CommonMark's: one that stayed open by mistake would swallow a call. */
static void end_run(mr_code_spans *q, char next) {
    if (!q->run)
        return;
    if (q->fence) {
        if (q->run_mark == q->fence_mark && q->run >= q->fence &&
            (!q->line_begun || q->fence_on_this_line || next == '\n'))
            q->fence = 0;
    } else if (!q->line_begun && q->run >= 3) {
        q->fence = q->run;
        q->fence_mark = q->run_mark;
        q->fence_on_this_line = true;
    } else if (q->run_mark == '`' && (!q->span || q->span == q->run)) {
        q->span = q->span ? 0 : q->run;
    }
    q->run = 0;
    q->line_begun = true;
}

void mr_code_spans_take(mr_code_spans *code_spans, char byte) {
    if (byte != code_spans->run_mark)
        end_run(code_spans, byte);
    if (byte == '`' || byte == '~') {
        code_spans->run_mark = byte;
        code_spans->run++;
    } else if (byte == '\n') {
        *code_spans = (mr_code_spans){.fence = code_spans->fence, .fence_mark = code_spans->fence_mark};
    } else if (byte != ' ' && byte != '\t') {
        code_spans->line_begun = true;
    }
}

bool mr_code_spans_in_code(mr_code_spans code_spans) {
    end_run(&code_spans, '<');
    return code_spans.fence || code_spans.span;
}

bool mr_code_spans_opens_span(mr_code_spans code_spans) {
    bool after_backtick = code_spans.run && code_spans.run_mark == '`' && !code_spans.span;
    end_run(&code_spans, '<');
    return after_backtick && code_spans.span;
}
