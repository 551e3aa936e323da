/* Streaming detokenization: from the bytes of reasoning or text to events of whole UTF-8 characters. */
#ifndef MR_CHAT_TEXT_EVENTS_H
#define MR_CHAT_TEXT_EVENTS_H

#include "chat/event.h"

/* Owns nothing. Set the first four fields, and leave the others zero. */
typedef struct mr_text_events {
    mr_chat_event_handler *handler;
    void *user;
    mr_chat_event_kind kind;
    bool verbatim; /* else the newlines at its start and its end are markup, and are dropped */
    bool begun;
    size_t held_newlines; /* they count only if more follows */
    char character[4];    /* the bytes so far of the next one */
    size_t character_length;
    char ready[256]; /* the next event */
    size_t ready_length;
} mr_text_events;

/* These two may wait for mr_text_events_send. */
void mr_text_events_add(mr_text_events *events, mr_text bytes);
void mr_text_events_keep_newlines(mr_text_events *events);
void mr_text_events_send(mr_text_events *events);
/* Also sends a last character that was cut short. */
void mr_text_events_flush(mr_text_events *events);
/* Ends the reasoning and starts the text. */
void mr_text_events_end_reasoning(mr_text_events *events);

#endif
