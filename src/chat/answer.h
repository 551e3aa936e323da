/* A reasoning parser without tools or constraints, for the terminal. An answer is reasoning up to the first
 * </think>, then text. The newlines around each are markup and are dropped, as are the stop tokens. turn.h is
 * the full parser. */
#ifndef MR_CHAT_ANSWER_H
#define MR_CHAT_ANSWER_H

#include "chat/text_events.h"

/* Owns nothing. The fields are private. */
typedef struct mr_answer {
    const moraine_model *model;
    moraine_token think_end, turn_end, text_end;
    mr_text_events events;
} mr_answer;

/* `thinking` says that the prompt left <think> open. */
void mr_answer_start(mr_answer *answer, const moraine_model *model, bool thinking,
                     mr_chat_event_handler *handler, void *user);
void mr_answer_push(mr_answer *answer, moraine_token token);
/* Reports a last character that was cut short. */
void mr_answer_finish(mr_answer *answer);

#endif
