/* Normalising the messages that clients send, before the chat template renders them: it trims them, drops
 * empty answers, parses tool calls' arguments, and puts tools' results in the order of their calls. */
#ifndef MR_CHAT_HISTORY_H
#define MR_CHAT_HISTORY_H

#include "chat/chat.h"

/* As Python's str.strip. */
mr_text mr_trim(mr_text text);

/* Trimmed, and without the billing header that Claude Code puts before a system prompt. */
mr_text mr_message_content(const mr_message *message);
/* An object to release, or NULL for none. Anything else becomes the one argument "arguments". */
moraine_status mr_call_arguments(const mr_tool_call *call, struct json_object **arguments,
                                 moraine_error *error);

/* A chat's messages without the empty answers, and with results in the order of their calls. */
typedef struct mr_history {
    const mr_message **messages;
    size_t count;
    const mr_message *continued; /* the assistant prefill, which is not among the messages; or NULL */
} mr_history;

/* `chat` has a message. Free the history after a failure too. */
moraine_status mr_history_arrange(const mr_chat *chat, mr_history *history, moraine_error *error);
void mr_history_free(mr_history *history);

#endif
