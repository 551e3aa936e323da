/* A query: a request to generate, in the one form that every API is read into. It holds the messages, the
 * tools, the sampling settings and the constraints. */
#ifndef MR_SERVER_API_QUERY_H
#define MR_SERVER_API_QUERY_H

#include "chat/turn.h"
#include "server/api/defaults.h"
#include "server/api/field.h"
#include "server/api/unsupported.h"

/* Text is not tokenized beyond this many, so a prompt that can never fit costs little. */
enum { MR_MAX_COUNTED_TOKENS = 1 << 21 };

/* A tool as the client knows it. The model sees only plain functions with flat names. */
typedef struct mr_request_tool {
    mr_text name, name_space; /* the data of `name_space` is NULL outside a namespace */
    bool custom;              /* it takes free text, which the model writes as the argument `input` */
    bool search;              /* it is Responses' `tool_search`, run by the client */
    bool deferred;            /* it stays out of the system turn, so finding it keeps the prefix cached */
    bool introduced;          /* a message has shown its definition */
    size_t item;              /* 1 + the index of the input item that declares it; 0 for one of `tools` */
} mr_request_tool;

/* A message while it is read. */
typedef struct mr_pending_message {
    mr_role role;
    size_t source; /* its index in the client's list */
    mr_buffer content, reasoning, calls;
    mr_buffer pictures; /* of mr_attachment, whose images it owns */
    mr_text call_id;
    uint64_t answer_id;
    /* The client cannot take it back: it is from an earlier turn, or from a tool. So what the model cannot be
     * shown becomes a note, where it would else be refused. */
    bool settled;
} mr_pending_message;

typedef struct mr_query {
    const mr_api_defaults *defaults;
    mr_field body;
    mr_text model_name; /* for the reply */

    bool raw; /* the prompt is `tokens`, not `chat` */
    moraine_tokens tokens;
    mr_chat chat; /* its messages and effort are set by mr_query_finish */
    mr_rules rules;
    bool thinking;
    mr_effort effort; /* if it thinks */
    mr_sampling_overrides sampling;
    int64_t seed;       /* -1 for a fresh one */
    int64_t max_tokens; /* 0 for no limit */

    bool stream, include_usage, progress, logprobs;
    int64_t top_logprobs;
    bool hide_reasoning, reasoning_as_blob, summarise_reasoning; /* how the reply is to carry it */

    /* Private lists: of mr_pending_message, mr_message, mr_request_tool, mr_text and json_object pointers. */
    mr_buffer pending_messages, messages, tools, stops, owned;
    mr_buffer custom_names;    /* of mr_text, as the model sees them; sorted */
    json_object *definitions;  /* one for each of `tools` */
    json_object *tool_indices; /* by the name that the model sees */
    size_t next_declared;      /* the first tool whose input item has not been read */
    bool hosted_search;        /* the request counts on the server to search its deferred tools */
    size_t newest;             /* the client's index of the message that is to be answered */
    size_t picture_count;
    double megapixels;
    mr_pending_message spare; /* returned when RAM has run out */
} mr_query;

/* Parses the body. The query must not move, and is to be freed even if there is an error. */
void mr_query_open(mr_query *query, const mr_api_defaults *defaults, mr_text body, mr_http_error *http_error);
/* Call it once an API has read all. Returns whether there is no error. */
bool mr_query_finish(mr_query *query);
void mr_query_free(mr_query *query);
/* Parses JSON, which a message calls `name`, frees the buffer, and keeps the value as long as the query. */
json_object *mr_query_keep(mr_query *query, const char *name, mr_buffer *json);

/* ---- Messages ---- */

/* The result is valid until the next is added. */
mr_pending_message *mr_query_add(mr_query *query, mr_role role, size_t source);
/* The last message if it has this role, or NULL. */
mr_pending_message *mr_query_last(mr_query *query, mr_role role);
/* The client's index of the chat's message number `message`. */
size_t mr_query_source(const mr_query *query, size_t message);

/* ---- Their content (content.c) ---- */

/* Adds the system messages that a body has outside its list. Call it before any other is added. */
void mr_read_system(mr_query *query);
/* What a message has beside its role and its content. Read those first. */
void mr_read_message_fields(mr_query *query, const mr_field *message, mr_pending_message *pending);
mr_role mr_read_role(const mr_field *message);
/* If mr_response_id made `id`, notes in `pending` which answer it is. */
void mr_read_id(mr_text id, mr_pending_message *pending);

/* Appends a string, or a list of parts with `separator` between them. */
void mr_read_content(mr_query *query, const mr_field *content, const char *separator,
                     mr_pending_message *pending);
void mr_read_part(mr_query *query, const mr_field *part, const char *separator, mr_pending_message *pending);
void mr_read_picture(mr_query *query, const mr_field *part, mr_pending_message *pending);
/* Appends `part`, after `separator` unless `text` is empty. */
void mr_join(mr_buffer *text, const char *separator, mr_text part);

/* ---- Settings (settings.c) ---- */

/* Reads all that says how to answer, under the names of every API, and refuses what cannot be honoured in
 * the API `site`. */
void mr_read_settings(mr_query *query, mr_field_site site);
/* Text, in which added tokens are recognised; or ids; or a list of both. It may stop beyond
 * MR_MAX_COUNTED_TOKENS. */
void mr_read_tokens(const moraine_model *model, const mr_field *field, bool special, moraine_tokens *tokens);
/* Sets what the request may share with other clients' in the prefix cache. It borrows the query's salt. */
void mr_query_scope(const mr_query *query, moraine_request *request);
moraine_sampling mr_query_sampling(const mr_query *query, bool thinking, uint64_t fresh_seed);

/* ---- Thinking (thinking.c) ---- */

void mr_read_thinking(mr_query *query, mr_field_site site);
/* Sets the reasoning effort. False if the field is absent, or turns thinking off. */
bool mr_read_effort(mr_query *query, const mr_field *field);

/* ---- Tools (tools.c) ---- */

#define MR_TOOL_SEARCH "tool_search" /* the type of Responses' tool, and the name that the model sees */

/* Reads `tools`, `tool_choice` and `parallel_tool_calls`, in the forms of all APIs. */
void mr_read_tools(mr_query *query, mr_field_site site);
/* Adds a past call, whose fields are in `call`, to an assistant's message. Read the tools first. */
void mr_read_call(mr_query *query, const mr_field *call, mr_text id, mr_pending_message *pending);

/* ---- Where they are shown (tool_search.c) ---- */

/* Call it once the request's own `tools` have been read. */
void mr_settle_deferrals(mr_query *query, mr_field_site site);
/* Gives the chat its tools, the deferred ones last. If all are deferred, they are only part of the history.
 */
void mr_offer_tools(mr_query *query);
/* Appends the definition of a deferred tool, the first time that it is referred to. Else returns false. */
bool mr_introduce_tool(mr_query *query, mr_text name, mr_buffer *text);
/* Appends the definitions of the deferred tools that an input item declares. Call it in the items' order. */
void mr_introduce_declared_tools(mr_query *query, size_t item, mr_buffer *text);
/* The tool that the model knows by this name; a plain function of that name if there is none. */
mr_request_tool mr_query_tool(const mr_query *query, mr_text name);

/* ---- Lists in buffers ---- */

#define MR_LIST(buffer, type) ((type *)(void *)(buffer).data)
#define MR_LENGTH(buffer, type) ((buffer).length / sizeof(type))

static inline void mr_list_add(mr_buffer *list, const void *item, size_t size) {
    mr_buffer_append(list, (mr_text){item, size});
}

static inline size_t mr_tool_count(const mr_query *query) {
    return MR_LENGTH(query->tools, mr_request_tool);
}

static inline mr_request_tool *mr_tool_at(const mr_query *query, size_t index) {
    return &MR_LIST(query->tools, mr_request_tool)[index];
}

#endif
