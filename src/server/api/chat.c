/* OpenAI's Chat Completions. */
#include "server/api/chunks.h"
#include "server/api/responses.h"

/* ---- The request ---- */

static void read_messages(mr_query *query) {
    mr_field messages = mr_field_member(&query->body, "messages");
    if (!mr_field_count(&messages))
        mr_field_refuse(&messages, "must be a list of at least one message");
    for (size_t i = 0; i < mr_field_count(&messages); i++) {
        mr_field message = mr_field_item(&messages, i), content = mr_field_member(&message, "content");
        mr_pending_message *pending = mr_query_add(query, mr_read_role(&message), i);
        mr_read_content(query, &content, "", pending);
        mr_read_message_fields(query, &message, pending);
    }
}

static void read_request(mr_query *query) {
    const mr_field *body = &query->body;
    const mr_field input = mr_field_member(body, "input"), messages = mr_field_member(body, "messages");
    mr_read_settings(query, MR_IN_CHAT);
    mr_read_tools(query, MR_IN_CHAT);
    mr_read_system(query);
    if (input.value && messages.value)
        mr_field_refuse(&input, "cannot go with `messages`: send one of them");
    if (input.value)
        mr_read_input(query); /* as Cursor sends it */
    else
        read_messages(query);
}

/* ---- The whole reply ---- */

/* Returns whether there was any. */
static bool put_joined(const mr_response *response, mr_part_kind kind, const char *key, mr_buffer *out) {
    mr_buffer joined = {0};
    for (size_t i = 0; i < mr_part_count(response); i++)
        if (mr_part_at(response, i)->kind == kind)
            mr_buffer_append(&joined, mr_buffer_text(&mr_part_at(response, i)->text));
    bool any = joined.length > 0;
    if (any)
        MR_PUT(out, ",?:?", key, mr_buffer_text(&joined));
    out->failed |= joined.failed;
    mr_buffer_free(&joined);
    return any;
}

/* Returns whether there was any. A call that was cut off is left out. */
static bool put_calls(const mr_response *response, mr_buffer *out) {
    bool any = false;
    for (size_t i = 0; i < mr_part_count(response); i++) {
        const mr_content_part *part = mr_part_at(response, i);
        if (part->kind != MR_PART_CALL || part->cut)
            continue;
        bool custom = mr_part_tool(response, part).custom;
        const char *type = custom ? "custom" : "function";
        mr_put(out, any ? "" : ",'tool_calls':[");
        MR_PUT(out, ",{'id':?,'type':?,?:{'name':?,?:?}}", mr_response_id(response, "call_", part).text, type,
               type, mr_buffer_text(&part->name), custom ? "input" : "arguments",
               mr_buffer_text(&part->text));
        any = true;
    }
    mr_put(out, any ? "]" : "");
    return any;
}

static void put_logprobs(const mr_response *response, size_t first, size_t end, mr_buffer *out) {
    if (!response->query->logprobs)
        return;
    mr_put(out, ",'logprobs':{'content':[");
    mr_put_logprobs(response, first, end, out);
    mr_put(out, "]}");
}

static void put_whole(const mr_response *response, mr_buffer *out) {
    mr_chunk_open(response, out);
    mr_put(out, ",'message':{'role':'assistant'");
    put_joined(response, MR_PART_REASONING, "reasoning_content", out);
    bool has_text = put_joined(response, MR_PART_TEXT, "content", out);
    bool has_calls = put_calls(response, out);
    mr_put(out, has_text ? "}" : has_calls ? ",'content':null}" : ",'content':''}");
    put_logprobs(response, 0, response->placed_logprobs, out);
    mr_chunk_finish(response, out);
}

/* ---- The stream ---- */

static void begin(mr_response *response, mr_buffer *out) {
    mr_chunk_open(response, out);
    mr_put(out, ",'delta':{'role':'assistant','content':''}");
    mr_chunk_close(out);
}

/* A chunk has no form for a custom tool's call, so its input stands in for a function's arguments. */
static void open_part(mr_response *response, const mr_content_part *part, mr_buffer *out) {
    if (part->kind != MR_PART_CALL)
        return;
    mr_chunk_open(response, out);
    MR_PUT(
        out,
        ",'delta':{'tool_calls':[{'index':?,'id':?,'type':'function','function':{'name':?,'arguments':''}}]}",
        part->call, mr_response_id(response, "call_", part).text, mr_buffer_text(&part->name));
    mr_chunk_close(out);
}

static void delta(mr_response *response, const mr_content_part *part, mr_text text, size_t first_logprob,
                  mr_buffer *out) {
    mr_chunk_open(response, out);
    if (part->kind == MR_PART_CALL)
        MR_PUT(out, ",'delta':{'tool_calls':[{'index':?,'function':{'arguments':?}}]}", part->call, text);
    else
        MR_PUT(out, ",'delta':{?:?}", part->kind == MR_PART_TEXT ? "content" : "reasoning_content", text);
    if (part->kind == MR_PART_TEXT)
        put_logprobs(response, first_logprob, part->end_logprob, out);
    mr_chunk_close(out);
}

const mr_api mr_chat_api = {.name = "chat",
                            .read = read_request,
                            .put_error = mr_http_error_put_openai,
                            .put_whole = put_whole,
                            .begin = begin,
                            .open = open_part,
                            .delta = delta,
                            .idle = mr_chunk_idle,
                            .progress = mr_chunk_progress,
                            .end = mr_chunk_end,
                            .fail = mr_chunk_fail};
