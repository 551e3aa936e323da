/* From the bytes of reasoning or text to events of whole characters. */
#ifndef MR_CHAT_PROSE_H
#define MR_CHAT_PROSE_H

#include "chat/event.h"

/* Owns nothing. Set the first four fields, and leave the others zero. */
typedef struct mr_prose {
    mr_event_handler *handler;
    void *user;
    mr_event_kind kind;
    bool verbatim; /* else the newlines at its start and its end are markup, and are dropped */
    bool begun;
    size_t held_newlines; /* they count only if more follows */
    char character[4];    /* the bytes so far of the next one */
    size_t character_length;
    char ready[256]; /* the next event */
    size_t ready_length;
} mr_prose;

/* These two may wait for mr_prose_send. */
void mr_prose_add(mr_prose *prose, mr_text bytes);
void mr_prose_keep_newlines(mr_prose *prose);
void mr_prose_send(mr_prose *prose);
/* Also sends a last character that was cut short. */
void mr_prose_break(mr_prose *prose);
/* Ends the reasoning and starts the text. */
void mr_prose_turn_to_text(mr_prose *prose);

#endif
