/* Splitting generated tokens into reasoning and text. */
#include "chat/answer.h"

#include "chat/markers.h"
#include "grammar/vocab_trie.h"

void mr_answer_start(mr_answer *answer, const moraine_model *model, const moraine_tokens *prompt,
                     size_t max_tokens, bool thinking, mr_chat_event_handler *handler, void *user) {
    *answer = (mr_answer){
        .model = model,
        .think_end = moraine_token_find(model, MR_THINK_END),
        .turn_end = moraine_token_find(model, MR_TURN_END),
        .text_end = moraine_token_find(model, MR_TEXT_END),
        .events = {.handler = handler, .user = user, .kind = thinking ? MR_EVENT_REASONING : MR_EVENT_TEXT},
    };
    mr_loop_guard_start(&answer->loop_guard, model, prompt, max_tokens);
}

moraine_token mr_answer_revise(const mr_answer *answer, moraine_token token) {
    const bool ends = token == answer->turn_end || token == answer->text_end || answer->looping;
    return ends && answer->events.kind == MR_EVENT_REASONING && answer->think_end >= 0 ? answer->think_end
                                                                                       : token;
}

void mr_answer_push(mr_answer *answer, moraine_token token) {
    if (token == answer->turn_end || token == answer->text_end)
        return;
    if (token == answer->think_end && answer->events.kind == MR_EVENT_REASONING) {
        mr_text_events_end_reasoning(&answer->events);
        return;
    }
    if (answer->events.kind == MR_EVENT_REASONING)
        answer->looping = mr_loop_guard_take(&answer->loop_guard, token, MR_LOOP_IN_REASONING);
    mr_text_events_add(&answer->events, mr_token_text(answer->model, token));
    mr_text_events_send(&answer->events);
}

void mr_answer_finish(mr_answer *answer) {
    mr_text_events_flush(&answer->events);
}
