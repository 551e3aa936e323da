/* A request for an answer, in the one form that every dialect is read into. */
#ifndef MR_SERVER_QUERY_H
#define MR_SERVER_QUERY_H

#include "chat/turn.h"
#include "server/field.h"
#include "server/server.h"
#include "server/unsupported.h"

/* Text is not tokenized beyond this many, so a prompt that can never fit costs little. */
enum { MR_MAX_COUNTED_TOKENS = 1 << 21 };

/* A tool as the client knows it. The model sees only plain functions with flat names. */
typedef struct mr_request_tool {
    mr_text name, space; /* the data of `space` is NULL outside a namespace */
    bool custom;         /* it takes free text, which the model writes as the argument `input` */
} mr_request_tool;

/* A message while it is read. */
typedef struct mr_pending_message {
    mr_role role;
    size_t source; /* its index in the client's list */
    mr_buffer content, reasoning, calls;
    mr_buffer pictures; /* of mr_attachment, whose pictures it owns */
    mr_text call_id;
    uint64_t answer_id;
} mr_pending_message;

typedef struct mr_query {
    const mr_server_setup *setup;
    mr_field body;

    bool raw; /* the prompt is `tokens`, not `chat` */
    moraine_tokens tokens;
    mr_chat chat; /* its messages and effort are set by mr_query_finish */
    mr_rules rules;
    bool thinking;
    mr_effort level; /* if it thinks */
    mr_sampling_overrides sampling;
    int64_t seed;       /* -1 for a fresh one */
    int64_t max_tokens; /* 0 for no limit */

    bool stream, usage_apart, progress, logprobs;
    int64_t rivals;
    bool hide_reasoning, seal_reasoning, summarise_reasoning; /* how the reply is to carry it */

    /* Private lists: of mr_pending_message, mr_message, mr_request_tool, mr_text and json_object pointers. */
    mr_buffer drafts, messages, tools, stops, owned;
    mr_buffer custom_names; /* of mr_text, as the model sees them; sorted */
    size_t picture_count;
    double megapixels;
    mr_pending_message spare; /* handed out when RAM has run out */
} mr_query;

/* Parses the body. The query must not move, and is to be freed even if there is a fault. */
void mr_query_open(mr_query *query, const mr_server_setup *setup, mr_text body, mr_http_error *fault);
/* Call it once a dialect has read all. Returns whether there is no fault. */
bool mr_query_finish(mr_query *query);
void mr_query_free(mr_query *query);
/* Parses JSON, which a message calls `name`, frees the buffer, and keeps the value as long as the query. */
json_object *mr_query_keep(mr_query *query, const char *name, mr_buffer *json);

/* ---- Messages ---- */

/* A draft is valid until the next is added. */
mr_pending_message *mr_query_add(mr_query *query, mr_role role, size_t source);
/* The last draft if it has this role, or NULL. */
mr_pending_message *mr_query_last(mr_query *query, mr_role role);
/* The client's index of the chat's message number `message`. */
size_t mr_query_source(const mr_query *query, size_t message);

/* ---- Their content (content.c) ---- */

/* Adds the system messages that a body has outside its list. Call it before any other is added. */
void mr_read_system(mr_query *query);
/* What a message has beside its role and its content. Read those first. */
void mr_read_message_fields(mr_query *query, const mr_field *message, mr_pending_message *draft);
mr_role mr_read_role(const mr_field *message);
/* If mr_response_id made `id`, notes in `draft` which answer it is. */
void mr_read_id(mr_text id, mr_pending_message *draft);

typedef struct mr_manner {
    const char *separator; /* between parts */
} mr_manner;

/* Appends a string, or a list of parts. What the model cannot be shown is refused, but in a tool's result
 * becomes a note. */
void mr_read_content(mr_query *query, const mr_field *content, mr_manner manner, mr_pending_message *draft);
void mr_read_part(mr_query *query, const mr_field *part, mr_manner manner, mr_pending_message *draft);
void mr_read_picture(mr_query *query, const mr_field *part, mr_pending_message *draft);
/* Appends `part`, after `separator` unless `text` is empty. */
void mr_join(mr_buffer *text, const char *separator, mr_text part);

/* ---- Settings (settings.c) ---- */

/* Reads all that says how to answer, under the names of every dialect, and refuses what cannot be honoured in
 * the API `place`. */
void mr_read_settings(mr_query *query, mr_field_site place);
/* Text, in which added tokens are recognised; or ids; or a list of both. It may stop beyond
 * MR_MAX_COUNTED_TOKENS. */
void mr_read_tokens(const moraine_model *model, const mr_field *field, bool special, moraine_tokens *tokens);
/* Sets what the request may share with other clients'. It borrows the query's salt. */
void mr_query_scope(const mr_query *query, moraine_request *request);
moraine_sampling mr_query_sampling(const mr_query *query, bool thinking, uint64_t fresh_seed);

/* ---- Thinking (thinking.c) ---- */

void mr_read_thinking(mr_query *query, mr_field_site place);
/* Sets the level. False if the field is absent, or names no thinking. */
bool mr_read_effort(mr_query *query, const mr_field *field);

/* ---- Tools (tools.c) ---- */

/* Reads `tools`, `tool_choice` and `parallel_tool_calls`, in the forms of all dialects. */
void mr_read_tools(mr_query *query);
/* Adds a past call, whose fields are in `call`, to an assistant's message. Read the tools first. */
void mr_read_call(mr_query *query, const mr_field *call, mr_text id, mr_pending_message *draft);
/* The tool that the model knows by this name; a plain function of that name if there is none. */
mr_request_tool mr_query_tool(const mr_query *query, mr_text name);

/* ---- Lists in buffers ---- */

#define MR_LIST(buffer, type) ((type *)(void *)(buffer).data)
#define MR_LENGTH(buffer, type) ((buffer).length / sizeof(type))

static inline void mr_list_add(mr_buffer *list, const void *item, size_t size) {
    mr_buffer_append(list, (mr_text){item, size});
}

#endif
