/* The assistant's turn while it is generated. It parses tokens into events (reasoning, text and tool calls),
 * finds stop strings, and says why the turn ended. It also drives constrained decoding: it gives the mask of
 * the tokens that may come next, under a JSON format, `tool_choice`, strict tools and the reasoning budget.
 *
 * A turn belongs to one thread at a time, so a connection's thread can make it and the engine's drive it:
 * mr_turn_allowed, mr_turn_revise and mr_turn_push are a moraine_request's `allowed`, `revise` and
 * `on_token`. */
#ifndef MR_CHAT_TURN_H
#define MR_CHAT_TURN_H

#include "chat/event.h"
#include "chat/render.h"
#include "grammar/vocab_trie.h"

typedef struct mr_turn mr_turn;

typedef enum mr_tool_choice {
    MR_TOOLS_AUTO,
    MR_TOOLS_NONE,
    MR_TOOLS_REQUIRED, /* one call or more, and no text */
    MR_TOOLS_NAMED,    /* exactly one call, of `tool_name` */
} mr_tool_choice;

/* What the answer must obey. All zeros asks for nothing. A tool whose definition has "strict": true is only
 * called with arguments that fit its schema. */
typedef struct mr_rules {
    mr_tool_choice tool_choice;
    mr_text tool_name;
    bool single_call; /* no parallel calls */

    /* The text is JSON that fits `schema`, or without one any JSON object. With tools, the answer is either
     * that or calls. */
    bool json;
    struct json_object *schema;
    const char *schema_name; /* the request's field, for messages */

    const mr_text *stops; /* these end the text, and are left out of it; reasoning and calls may hold them */
    size_t stop_count;

    /* The thinking is closed after this many tokens. If it is 0 and `max_tokens` is 1,024 or more, it is
     * closed in time to keep a quarter of those, and at least 512, for the rest. */
    uint32_t reasoning_budget;
    uint32_t default_budget; /* without the former, it is closed no later than this; 0 for no limit */
    uint32_t max_tokens;     /* the job's `max_new`, which the engine enforces; 0 if the client set none */
    bool ignore_stop;        /* as the job's: neither a stop token nor repetition ends the turn */
} mr_rules;

typedef struct mr_turn_setup {
    const mr_vocab_trie *vocab;
    /* Both NULL for a raw completion: all is text, tags and newlines too. */
    const mr_chat *chat;
    const mr_prompt *prompt;
    const moraine_tokens *tokens; /* the prompt's, to tell a copy from a loop; may be NULL */
    mr_rules rules;
    mr_token_memo *memo;            /* remembers the finished answer for later prompts; may be NULL */
    mr_chat_event_handler *handler; /* runs inside mr_turn_push and mr_turn_finish */
    void *user;
} mr_turn_setup;

typedef enum mr_ending {
    MR_ENDING_CUT,         /* from outside, or not yet: the job's result says why */
    MR_ENDING_DONE,        /* the model ended it; with `calls`, it waits for their results */
    MR_ENDING_STOP_STRING, /* see `stop` */
    MR_ENDING_REPETITION,  /* a loop outside the thinking; report it as the length limit */
    MR_ENDING_FAILED,      /* see `error` */
} mr_ending;

typedef struct mr_outcome {
    mr_ending ending;
    size_t stop;               /* the index of the stop string */
    uint32_t calls;            /* complete ones */
    uint32_t reasoning_tokens; /* </think> included */
    moraine_error error;
} mr_outcome;

/* Keeps only `vocab`, `tokens`, `memo` and `user`: the chat, the prompt, the rules and their JSON may be
 * freed. It may count a reference to a tool's schema, so the thread that owns the JSON must free the turn.
 * Fails with MORAINE_ERROR_ARGUMENT, naming the field, if the rules cannot be met or a schema cannot be
 * enforced. */
moraine_status mr_turn_new(const mr_turn_setup *setup, mr_turn **turn, moraine_error *error);
void mr_turn_free(mr_turn *turn);

/* Whether mr_turn_allowed can ever return anything but NULL. */
bool mr_turn_is_constrained(const mr_turn *turn);
/* A bit for each token that may come next, valid until the next call; NULL if all may. */
const uint64_t *mr_turn_allowed(mr_turn *turn);
/* The token to take for one that was sampled. A stop token inside the thinking would leave the turn without
 * an answer, so it becomes </think>, unless the thinking ends in a call. */
moraine_token mr_turn_revise(mr_turn *turn, moraine_token token);
/* Takes every token, revised if need be, stop tokens too. Returns false if the job must be cancelled: at a
 * stop string, at repetition and at a failure. The outcome then overrides the job's result. */
bool mr_turn_push(mr_turn *turn, moraine_token token);
/* Call it when the job has ended, for whatever reason. Gives the events that were held back. */
void mr_turn_finish(mr_turn *turn);
/* So far; valid as long as the turn. */
const mr_outcome *mr_turn_outcome(const mr_turn *turn);

#endif
