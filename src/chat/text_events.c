/* Holding back incomplete characters, and newlines that may be markup. */
#include "chat/text_events.h"

void mr_text_events_send(mr_text_events *events) {
    if (events->ready_length)
        events->handler(events->user, &(mr_chat_event){.kind = events->kind,
                                                       .text = {events->ready, events->ready_length}});
    events->ready_length = 0;
}

static void make_ready(mr_text_events *p, mr_text character) {
    if (character.length > sizeof p->ready - p->ready_length)
        mr_text_events_send(p);
    memcpy(p->ready + p->ready_length, character.data, character.length);
    p->ready_length += character.length;
}

void mr_text_events_keep_newlines(mr_text_events *events) {
    for (; events->held_newlines; events->held_newlines--)
        make_ready(events, mr_text_of("\n"));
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

void mr_text_events_add(mr_text_events *events, mr_text bytes) {
    for (size_t i = 0; i < bytes.length; i++)
        take_byte(events, bytes.data[i]);
}

void mr_text_events_flush(mr_text_events *events) {
    if (events->character_length)
        take_character(events, mr_text_of(MR_UTF8_REPLACEMENT));
    events->character_length = 0;
    mr_text_events_send(events);
}

void mr_text_events_end_reasoning(mr_text_events *events) {
    mr_text_events_flush(events);
    *events = (mr_text_events){.handler = events->handler, .user = events->user, .kind = MR_EVENT_TEXT};
}
