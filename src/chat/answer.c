#include "chat/answer.h"

#include "chat/markers.h"

void mr_answer_start(mr_answer *answer, const moraine_model *model, bool thinking, mr_event_handler *handler,
                     void *user) {
    *answer = (mr_answer){
        .model = model,
        .handler = handler,
        .user = user,
        .think_end = moraine_token_find(model, MR_THINK_END),
        .turn_end = moraine_token_find(model, MR_TURN_END),
        .text_end = moraine_token_find(model, MR_TEXT_END),
        .section = thinking ? MR_EVENT_REASONING : MR_EVENT_TEXT,
    };
}

static void send_ready(mr_answer *a) {
    if (a->ready_length)
        a->handler(a->user, &(mr_event){.kind = a->section, .text = {a->ready, a->ready_length}});
    a->ready_length = 0;
}

static void make_ready(mr_answer *a, mr_text character) {
    if (character.length > sizeof a->ready - a->ready_length)
        send_ready(a);
    memcpy(a->ready + a->ready_length, character.data, character.length);
    a->ready_length += character.length;
}

static void take_character(mr_answer *a, mr_text character) {
    if (character.data[0] == '\n') {
        a->held_newlines += a->section_begun;
        return;
    }
    for (; a->held_newlines; a->held_newlines--)
        make_ready(a, mr_text_of("\n"));
    make_ready(a, character);
    a->section_begun = true;
}

static void take_byte(mr_answer *a, char byte) {
    a->character[a->character_length++] = byte;
    while (a->character_length) {
        int32_t code;
        size_t size = mr_utf8_next((mr_text){a->character, a->character_length}, &code);
        if (code == MR_UTF8_CUT_SHORT)
            return;
        take_character(a, code < 0 ? mr_text_of(MR_UTF8_REPLACEMENT) : (mr_text){a->character, size});
        a->character_length -= size;
        memmove(a->character, a->character + size, a->character_length);
    }
}

static void end_section(mr_answer *a) {
    if (a->character_length)
        take_character(a, mr_text_of(MR_UTF8_REPLACEMENT));
    send_ready(a);
    a->character_length = a->held_newlines = 0;
    a->section_begun = false;
}

void mr_answer_push(mr_answer *answer, moraine_token token) {
    if (token == answer->turn_end || token == answer->text_end)
        return;
    if (token == answer->think_end && answer->section == MR_EVENT_REASONING) {
        end_section(answer);
        answer->section = MR_EVENT_TEXT;
        return;
    }
    size_t length;
    const char *bytes = moraine_token_text(answer->model, token, &length);
    for (size_t i = 0; i < length; i++)
        take_byte(answer, bytes[i]);
    send_ready(answer);
}

void mr_answer_finish(mr_answer *answer) {
    end_section(answer);
}
