/* The inside of a turn: turn_setup.c fills it from the rules, and turn.c drives it. */
#ifndef MR_CHAT_TURN_INTERNAL_H
#define MR_CHAT_TURN_INTERNAL_H

#include "chat/call_parser.h"
#include "chat/code_spans.h"
#include "chat/loop_guard.h"
#include "chat/reply_record.h"
#include "chat/stops.h"
#include "grammar/trie.h"

enum { CLOSING_TOKENS = 4 }; /* of the thinking, at most */

typedef enum phase {
    THINKING,
    TEXT,             /* free, but perhaps without calls */
    STRUCTURED_START, /* a call or the JSON must start */
    JSON,
    CALL,
    AFTER_CALL, /* where no text may follow */
    ENDED,
} phase;

struct mr_turn {
    const mr_vocab_trie *vocab;
    mr_chat_event_handler *handler;
    void *user;
    mr_arena arena;
    moraine_token think_end, call_start, call_end, turn_end, text_end, newline, blank_line;

    /* The rules. */
    mr_tools tools;
    const mr_grammar_value *json; /* NULL if the text is free */
    bool structured;              /* JSON or a call is required */
    bool thinks, may_call, bans_calls, single_call, ignore_stop;
    uint32_t budget; /* of reasoning tokens; 0 for none */

    phase phase;
    mr_text_events events;
    mr_code_spans code_spans;
    mr_stops stops;
    mr_call_parser calls;
    mr_matcher *matcher;
    mr_reply_record record;
    moraine_tokens reasoning_calls;       /* from the last run of calls inside the thinking on */
    moraine_token forced[CLOSING_TOKENS]; /* the next one is last */
    uint32_t forced_count;
    bool closing;     /* the thinking is being closed for the model */
    bool must_answer; /* and it may not stop before its first token of text */
    mr_loop_guard loop_guard;
    uint64_t *mask;
    mr_outcome outcome;
};

static inline void start_text(mr_turn *t) {
    t->phase = t->structured ? STRUCTURED_START : TEXT;
    t->code_spans = (mr_code_spans){0};
    if (t->json)
        mr_matcher_start(t->matcher, t->json, 0);
}

#endif
