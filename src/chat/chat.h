/* A conversation, as every front end hands it to the prompt renderer. It borrows all that it points to. */
#ifndef MR_CHAT_CHAT_H
#define MR_CHAT_CHAT_H

#include "base/text.h"

struct json_object;

typedef enum mr_role { MR_ROLE_SYSTEM, MR_ROLE_USER, MR_ROLE_ASSISTANT, MR_ROLE_TOOL } mr_role;

typedef struct mr_tool_call {
    mr_text name;
    struct json_object *arguments; /* an object, or NULL for none */
} mr_tool_call;

typedef struct mr_message {
    mr_role role;
    mr_text content;
    mr_text reasoning; /* this and the calls are the assistant's only */
    const mr_tool_call *calls;
    size_t call_count;
} mr_message;

/* How much the model thinks before it answers. */
typedef enum mr_effort { MR_EFFORT_XHIGH, MR_EFFORT_MEDIUM, MR_EFFORT_LOW, MR_EFFORT_NONE } mr_effort;

typedef struct mr_chat {
    const mr_message *messages; /* system messages come first */
    size_t message_count;
    struct json_object *tools; /* an array of definitions, or NULL */
    mr_effort effort;
    bool forget_reasoning; /* leave out the reasoning before the user's last question */
} mr_chat;

#endif
