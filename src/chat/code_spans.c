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

void mr_code_spans_take(mr_code_spans *quoting, char byte) {
    if (byte != quoting->run_mark)
        end_run(quoting, byte);
    if (byte == '`' || byte == '~') {
        quoting->run_mark = byte;
        quoting->run++;
    } else if (byte == '\n') {
        *quoting = (mr_code_spans){.fence = quoting->fence, .fence_mark = quoting->fence_mark};
    } else if (byte != ' ' && byte != '\t') {
        quoting->line_begun = true;
    }
}

bool mr_code_spans_in_code(mr_code_spans quoting) {
    end_run(&quoting, '<');
    return quoting.fence || quoting.span;
}

bool mr_code_spans_opens_span(mr_code_spans quoting) {
    bool after_backtick = quoting.run && quoting.run_mark == '`' && !quoting.span;
    end_run(&quoting, '<');
    return after_backtick && quoting.span;
}
