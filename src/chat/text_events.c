#include "chat/text_events.h"

void mr_text_events_send(mr_text_events *prose) {
    if (prose->ready_length)
        prose->handler(prose->user,
                       &(mr_chat_event){.kind = prose->kind, .text = {prose->ready, prose->ready_length}});
    prose->ready_length = 0;
}

static void make_ready(mr_text_events *p, mr_text character) {
    if (character.length > sizeof p->ready - p->ready_length)
        mr_text_events_send(p);
    memcpy(p->ready + p->ready_length, character.data, character.length);
    p->ready_length += character.length;
}

void mr_text_events_keep_newlines(mr_text_events *prose) {
    for (; prose->held_newlines; prose->held_newlines--)
        make_ready(prose, mr_text_of("\n"));
}

static void take_character(mr_text_events *p, mr_text character) {
    if (character.data[0] == '\n' && !p->verbatim) {
        p->held_newlines += p->begun;
        return;
    }
    mr_text_events_keep_newlines(p);
    make_ready(p, character);
    p->begun = true;
}

static void take_byte(mr_text_events *p, char byte) {
    p->character[p->character_length++] = byte;
    while (p->character_length) {
        int32_t code;
        size_t size = mr_utf8_next((mr_text){p->character, p->character_length}, &code);
        if (code == MR_UTF8_CUT_SHORT)
            return;
        take_character(p, code < 0 ? mr_text_of(MR_UTF8_REPLACEMENT) : (mr_text){p->character, size});
        p->character_length -= size;
        memmove(p->character, p->character + size, p->character_length);
    }
}

void mr_text_events_add(mr_text_events *prose, mr_text bytes) {
    for (size_t i = 0; i < bytes.length; i++)
        take_byte(prose, bytes.data[i]);
}

void mr_text_events_flush(mr_text_events *prose) {
    if (prose->character_length)
        take_character(prose, mr_text_of(MR_UTF8_REPLACEMENT));
    prose->character_length = 0;
    mr_text_events_send(prose);
}

void mr_text_events_end_reasoning(mr_text_events *prose) {
    mr_text_events_flush(prose);
    *prose = (mr_text_events){.handler = prose->handler, .user = prose->user, .kind = MR_EVENT_TEXT};
}
