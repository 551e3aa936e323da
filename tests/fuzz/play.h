/* A model that says what a script says, as far as a turn allows it, and a listener that checks the events.
 *
 * In a script, the bytes from 1 to 7 stand for </think>, <tool_call>, </tool_call>, <|im_end|>,
 * <|endoftext|>, <think> and <|im_start|>. */
#ifndef MR_TESTS_FUZZ_PLAY_H
#define MR_TESTS_FUZZ_PLAY_H

#include "chat/turn.h"
#include "fuzz.h"

typedef struct player {
    mr_text script;
    uint64_t cuts;      /* 0 says it byte by byte; any other number picks among the tokens that fit */
    uint32_t ad_lib;    /* after the script, so many more tokens that lean towards an ending */
    uint32_t said;      /* tokens */
    const char *phrase; /* the rest of an ending */
    bool strayed;       /* the mask has refused the script, and got another token */
} player;

/* -1 when there is no more to say. */
moraine_token next_token(player *p, const uint64_t *mask);
/* Appends the script that says `token`. False if there is none. */
bool spell_token(moraine_token token, mr_buffer *script);
const mr_vocab_trie *pico_vocab(void);

/* Start from all zeros. */
typedef struct listener {
    mr_buffer log; /* all events, with each change of kind marked, but for the arguments of cut calls */
    mr_buffer reasoning, text, name, arguments; /* the last two are the last call's */
    mr_chat_event_kind last;
    uint32_t calls, complete_calls;
    bool in_call;
} listener;

mr_chat_event_handler listen_to;
void listener_free(listener *l);

/* Checks that only the template's markup has become control tokens. */
void check_prompt(const moraine_token *tokens, size_t count, size_t pictures);

#endif
