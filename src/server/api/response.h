/* A response as it grows, in the one form that every API is written from: a list of parts, each of them
 * reasoning, text or a tool call. Also the table of functions that an API implements. */
#ifndef MR_SERVER_API_RESPONSE_H
#define MR_SERVER_API_RESPONSE_H

#include "server/api/output.h"
#include "server/api/query.h"
#include "json/json.h"

typedef struct mr_id {
    char text[48];
} mr_id;

typedef enum mr_part_kind { MR_PART_REASONING, MR_PART_TEXT, MR_PART_CALL } mr_part_kind;

typedef struct mr_content_part {
    mr_part_kind kind;
    uint32_t index, call; /* among the parts, and among the calls */
    mr_buffer text;       /* of a call: its arguments, or a custom tool's input */
    mr_buffer name;       /* of a call, as the model wrote it */
    bool closed, cut;     /* `cut`: it never came to its end */
    size_t first_logprob, end_logprob;
} mr_content_part;

typedef enum mr_reason {
    MR_REASON_DONE,
    MR_REASON_CALLS,
    MR_REASON_STOP_STRING,
    MR_REASON_LIMIT,
    MR_REASON_CONTEXT,
} mr_reason;

typedef struct mr_response mr_response;

typedef struct mr_api {
    const char *name;
    void (*read)(mr_query *query);
    void (*put_error)(const mr_http_error *http_error, mr_buffer *out);
    void (*put_whole)(const mr_response *response, mr_buffer *out);

    /* A stream: `begin`, then for each part `open`, `delta`s and `close`, then `end` or `fail`. Between any
     * two may come `idle` or `progress`. `open`, `close` and `progress` may be NULL. */
    void (*begin)(mr_response *response, mr_buffer *out);
    void (*open)(mr_response *response, const mr_content_part *part, mr_buffer *out);
    /* The text's logprobs are those from `first_logprob` to the part's `end_logprob`. */
    void (*delta)(mr_response *response, const mr_content_part *part, mr_text text, size_t first_logprob,
                  mr_buffer *out);
    void (*close)(mr_response *response, const mr_content_part *part, mr_buffer *out);
    void (*idle)(mr_response *response, mr_buffer *out);
    void (*progress)(mr_response *response, const mr_prefill_progress *progress, mr_buffer *out);
    void (*end)(mr_response *response, mr_buffer *out);
    void (*fail)(mr_response *response, const mr_http_error *http_error, mr_buffer *out);
    bool hidden_as_blob; /* reasoning that is not to be shown still has a part */
} mr_api;

extern const mr_api mr_chat_api, mr_completions_api, mr_responses_api, mr_messages_api;

struct mr_response {
    const mr_api *api;
    const mr_query *query;
    int64_t created;
    size_t prompt_tokens;
    bool thinks;                     /* the answer starts with reasoning */
    mr_buffer parts, token_logprobs; /* lists of mr_content_part and mr_logprobs */
    size_t placed_logprobs;          /* those that belong to a part; the others wait for their text */
    uint32_t calls;
    uint64_t position; /* the API's own count of what it has streamed */
    bool lost_call;    /* one was cut off */
    bool failed;       /* RAM ran out */

    /* Set at the end. */
    mr_reason reason;
    mr_text stop; /* with MR_REASON_STOP_STRING */
    moraine_result result;
    uint32_t reasoning_tokens;
    size_t diverged_at; /* the client's index of the first message that missed the prefix cache */
};

/* Each of these writes to `out` if the query is for a stream. */
void mr_response_add(mr_response *response, const mr_task_output *output, mr_buffer *out);
void mr_response_close_part(mr_response *response, bool cut, mr_buffer *out);
/* Writes a delta without text. If no part is open, it opens the one that is likely to come. */
void mr_response_add_empty_delta(mr_response *response, mr_buffer *out);
void mr_response_free(mr_response *response);

/* ---- For APIs ---- */

static inline size_t mr_part_count(const mr_response *response) {
    return MR_LENGTH(response->parts, mr_content_part);
}

static inline mr_content_part *mr_part_at(const mr_response *response, size_t index) {
    return &MR_LIST(response->parts, mr_content_part)[index];
}

static inline const mr_logprobs *mr_logprobs_at(const mr_response *response, size_t index) {
    return &MR_LIST(response->token_logprobs, mr_logprobs)[index];
}

/* A stream announces a part without its text: `done` is false then. */
static inline mr_text mr_part_text(const mr_content_part *part, bool done) {
    return done ? mr_buffer_text(&part->text) : mr_text_of("");
}

static inline mr_request_tool mr_part_tool(const mr_response *response, const mr_content_part *part) {
    return mr_query_tool(response->query, mr_buffer_text(&part->name));
}

/* The response's own id, or with `part` that part's. Each spells the chat's `answer_id`. */
mr_id mr_response_id(const mr_response *response, const char *prefix, const mr_content_part *part);
mr_text mr_response_token(const mr_response *response, moraine_token token);
/* Appends a call's arguments as an object, which is empty until `done`. */
void mr_put_arguments(const mr_content_part *part, bool done, mr_buffer *out);
/* Opens a named server-sent event, whose data is an object with that name as its `type`. */
void mr_open_event(const char *name, mr_buffer *out);
void mr_close_event(mr_buffer *out);
void mr_put_bytes(mr_text text, mr_buffer *out);
/* Appends the member `timings`, after a comma. */
void mr_put_timings(const mr_response *response, mr_buffer *out);
/* Appends the items of a list of log-probabilities, as Chat Completions and Responses have them. */
void mr_put_logprobs(const mr_response *response, size_t first, size_t end, mr_buffer *out);

#endif
