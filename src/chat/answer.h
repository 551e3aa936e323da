/* A reasoning parser without tools or constraints, for the terminal. An answer is reasoning up to the first
 * </think>, then text. The newlines around each are markup and are dropped, as are the stop tokens. turn.h is
 * the full parser. */
#ifndef MR_CHAT_ANSWER_H
#define MR_CHAT_ANSWER_H

#include "chat/loop_guard.h"
#include "chat/text_events.h"

/* Owns nothing. The fields are private. */
typedef struct mr_answer {
    const moraine_model *model;
    moraine_token think_end, turn_end, text_end;
    mr_text_events events;
    mr_loop_guard loop_guard;
    bool looping; /* in its thinking */
} mr_answer;

/* `thinking` says that the prompt left <think> open. `prompt` and `max_tokens` are as for
 * mr_loop_guard_start. */
void mr_answer_start(mr_answer *answer, const moraine_model *model, const moraine_tokens *prompt,
                     size_t max_tokens, bool thinking, mr_chat_event_handler *handler, void *user);
/* The token to take for one that was sampled: </think> if the thinking stops or loops. */
moraine_token mr_answer_revise(const mr_answer *answer, moraine_token token);
void mr_answer_push(mr_answer *answer, moraine_token token);
/* Reports a last character that was cut short. */
void mr_answer_finish(mr_answer *answer);

#endif
