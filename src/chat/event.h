/* The events that generated tokens are parsed into: reasoning, text and tool calls.
 *
 * Reasoning comes first. Text and calls follow, in any order. A call is MR_EVENT_CALL, any number of
 * MR_EVENT_ARGUMENTS, and then MR_EVENT_CALL_END or MR_EVENT_CALL_CUT, with nothing else in between. */
#ifndef MR_CHAT_EVENT_H
#define MR_CHAT_EVENT_H

#include "base/text.h"

typedef enum mr_chat_event_kind {
    MR_EVENT_REASONING,
    MR_EVENT_TEXT,
    MR_EVENT_CALL,      /* the text is the tool's whole name */
    MR_EVENT_ARGUMENTS, /* a fragment of JSON text */
    MR_EVENT_CALL_END,  /* the call is complete, and its fragments join to a JSON object */
    MR_EVENT_CALL_CUT,  /* the call was never finished, and must not be run */
} mr_chat_event_kind;

typedef struct mr_chat_event {
    mr_chat_event_kind kind;
    /* Whole UTF-8 characters, with U+FFFD for bytes that form none. Empty only at the end of a call. */
    mr_text text;
    uint32_t call; /* which of the answer's calls, from 0 */
} mr_chat_event;

/* `event` is valid during the call. */
typedef void mr_chat_event_handler(void *user, const mr_chat_event *event);

#endif
