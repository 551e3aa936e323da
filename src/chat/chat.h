/* A conversation, as every front end hands it to the chat template. It borrows all that it points to.
 *
 * render.h turns it into a prompt. turn.h turns the generated tokens back into reasoning, text and tool
 * calls. */
#ifndef MR_CHAT_CHAT_H
#define MR_CHAT_CHAT_H

#include "base/text.h"

struct json_object;

/* A developer's message is a system message. */
typedef enum mr_role { MR_ROLE_SYSTEM, MR_ROLE_USER, MR_ROLE_ASSISTANT, MR_ROLE_TOOL } mr_role;

typedef struct mr_tool_call {
    mr_text name;
    /* An object; a string with an object's JSON text, which need not be well formed; or NULL for none. */
    struct json_object *arguments;
    mr_text id; /* may be empty */
} mr_tool_call;

typedef struct mr_attachment {
    size_t at; /* bytes of the content before it */
    moraine_picture *picture;
} mr_attachment;

typedef struct mr_message {
    mr_role role;
    mr_text content;
    mr_text reasoning; /* this and the calls are the assistant's only */
    const mr_tool_call *calls;
    size_t call_count;
    mr_text call_id;               /* of the call that a tool's message answers; may be empty */
    const mr_attachment *pictures; /* in order; a user's or a tool's only */
    size_t picture_count;
    uint64_t answer_id; /* the one that an assistant's message was given, if the client sent it back; or 0 */
} mr_message;

/* How much the model thinks before it answers. */
typedef enum mr_effort { MR_EFFORT_XHIGH, MR_EFFORT_MEDIUM, MR_EFFORT_LOW, MR_EFFORT_NONE } mr_effort;

/* Messages are given as the client sent them: history.h says what the renderer repairs. */
typedef struct mr_chat {
    const mr_message *messages;
    size_t message_count;
    /* NULL, or an array of {"type": "function", "function": {"name", "description", "parameters", "strict"}},
     * or of the inner objects alone. The model sees them as they are. */
    struct json_object *tools;
    size_t deferred_tools; /* the last so many can be called, but only messages show them */
    mr_effort effort;
    bool forget_reasoning; /* leave out the reasoning before the user's last question */
    bool keep_reasoning;   /* keep it even where the model's template would leave it out */
    bool continue_last; /* assistant prefill: the answer continues a last assistant's message without calls */
    /* Without tools, show those that this conversation had last time, so that its prompt starts as it did
     * then. They cannot be called. */
    bool keep_tools;
    /* For the token memo (token_memo.h). */
    uint64_t answer_id; /* of the answer to come: random, and told to this client alone; 0 for none */
    mr_text session;    /* the client's own name for the conversation; may be empty */
    mr_text cache_salt; /* only chats with the same one share the memo's entries */
    bool no_cache;      /* the memo is neither read nor written */
    size_t max_tokens;  /* a prompt that has more may be left incomplete; 0 for no limit */
} mr_chat;

#endif
