/* Anthropic's Messages. Each part is a content block. */
#include "server/api/reasoning_blob.h"
#include "server/api/response.h"

static const char separator[] = "\n"; /* between a message's parts */

/* ---- The request ---- */

static void read_result(mr_query *query, const mr_field *block, size_t index) {
    mr_pending_message *pending = mr_query_add(query, MR_ROLE_TOOL, index);
    mr_field content = mr_field_member(block, "content");
    bool failed = false;
    mr_get_flag(block, "is_error", &failed);
    mr_buffer_add(&pending->content, failed ? "The tool failed." : "");
    pending->call_id = mr_get_text(block, "tool_use_id");
    mr_read_content(query, &content, separator, pending);
}

static void read_block(mr_query *query, const mr_field *block, mr_text type, mr_pending_message *pending) {
    bool assistant = pending->role == MR_ROLE_ASSISTANT;
    if (assistant && mr_text_is(type, "thinking")) {
        mr_text thinking = mr_need_text(block, "thinking");
        mr_join(&pending->reasoning, "\n", thinking);
        if (!thinking.length)
            mr_reasoning_blob_decode(mr_get_text(block, "signature"), &pending->reasoning);
    } else if (assistant && mr_text_is(type, "tool_use")) {
        mr_get_object(block, "input");
        mr_read_call(query, block, mr_get_text(block, "id"), pending);
    } else {
        mr_read_part(query, block, separator, pending);
    }
}

/* A user's message becomes one message for each result, and then one for its other blocks. */
static void read_message(mr_query *query, const mr_field *message) {
    mr_role role = mr_read_role(message);
    mr_field content = mr_field_member(message, "content");
    if (!content.value)
        mr_field_refuse(&content, "is missing: it must be a string or a list of blocks");
    if (!mr_field_is(&content, json_type_array) || !mr_field_count(&content)) {
        mr_pending_message *pending = mr_query_add(query, role, message->index);
        mr_read_content(query, &content, separator, pending);
        mr_read_message_fields(query, message, pending);
        return;
    }
    mr_pending_message *pending = NULL;
    for (int pass = 0; pass < 2; pass++) {
        for (size_t i = 0; i < mr_field_count(&content); i++) {
            mr_field block = mr_field_item(&content, i);
            mr_text type = mr_need_text(&block, "type");
            bool is_result = mr_text_is(type, "tool_result");
            if (pass == 0 && is_result)
                read_result(query, &block, message->index);
            if (pass == 0 || is_result)
                continue;
            pending = pending ? pending : mr_query_add(query, role, message->index);
            read_block(query, &block, type, pending);
        }
    }
    pending = pending ? pending : mr_query_last(query, MR_ROLE_TOOL);
    if (pending)
        mr_read_message_fields(query, message, pending);
}

/* The index of the user's last message, or 0. */
static size_t find_last_user(const mr_field *messages) {
    for (size_t i = mr_field_count(messages); i-- > 0;) {
        const mr_field message = mr_field_item(messages, i);
        if (mr_text_is(mr_json_text(mr_field_member(&message, "role").value), "user"))
            return i;
    }
    return 0;
}

static void read_request(mr_query *query) {
    mr_read_settings(query, MR_IN_MESSAGES);
    mr_read_tools(query, MR_IN_MESSAGES);
    for (size_t i = 0; i < MR_LENGTH(query->tools, mr_request_tool); i++)
        MR_LIST(query->tools, mr_request_tool)[i].custom = false; /* here, every call's input is an object */
    mr_read_system(query);
    const mr_field messages = mr_field_member(&query->body, "messages");
    if (!mr_field_count(&messages))
        mr_field_refuse(&messages, "must be a list of at least one message");
    const size_t last_user = find_last_user(&messages);
    for (size_t i = 0; i < mr_field_count(&messages); i++) {
        mr_field message = mr_field_item(&messages, i);
        if (i >= last_user || !mr_text_is(mr_get_text(&message, "clear_at"), "next_user_message"))
            read_message(query, &message);
    }
}

/* ---- The whole reply ---- */

static void put_signature(const mr_response *response, const mr_content_part *part, mr_buffer *out) {
    mr_put(out, ",'signature':");
    mr_reasoning_blob_put(out, response->query->hide_reasoning ? mr_buffer_text(&part->text) : (mr_text){0});
}

/* Until `done`, it is shown empty. */
static void put_block(const mr_response *response, const mr_content_part *part, bool done, mr_buffer *out) {
    if (part->kind == MR_PART_TEXT) {
        MR_PUT(out, "{'type':'text','text':?", mr_part_text(part, done));
    } else if (part->kind == MR_PART_CALL) {
        MR_PUT(out,
               "{'type':'tool_use','id':?,'name':?,'input':", mr_response_id(response, "toolu_", part).text,
               mr_buffer_text(&part->name));
        mr_put_arguments(part, done, out);
    } else {
        MR_PUT(out, "{'type':'thinking','thinking':?",
               mr_part_text(part, done && !response->query->hide_reasoning));
        if (done)
            put_signature(response, part, out);
        else
            mr_put(out, ",'signature':''");
    }
    mr_put(out, "}");
}

static void open_message(const mr_response *response, mr_buffer *out) {
    MR_PUT(out, "{'id':?,'type':'message','role':'assistant','model':?,'content':[",
           mr_response_id(response, "msg_", NULL).text, response->query->model_name);
}

static void put_reason(const mr_response *response, mr_buffer *out) {
    static const char *const names[] = {[MR_REASON_DONE] = "end_turn",
                                        [MR_REASON_CALLS] = "tool_use",
                                        [MR_REASON_STOP_STRING] = "stop_sequence",
                                        [MR_REASON_LIMIT] = "max_tokens",
                                        [MR_REASON_CONTEXT] = "model_context_window_exceeded"};
    MR_PUT(out, ",'stop_reason':?,'stop_sequence':?", names[response->reason], response->stop);
}

static void put_usage(size_t prefilled, size_t reused, size_t generated, mr_buffer *out) {
    MR_PUT(out,
           ",'usage':{'input_tokens':?,'cache_creation_input_tokens':0,'cache_read_input_tokens':?,"
           "'output_tokens':?}",
           prefilled, reused, generated);
}

static void put_usage_and_timings(const mr_response *response, mr_buffer *out) {
    const moraine_result *result = &response->result;
    put_usage(result->prompt_tokens - result->reused_tokens, result->reused_tokens, result->generated_tokens,
              out);
    mr_put_timings(response, out);
}

/* A call that was cut off is left out. */
static void put_whole(const mr_response *response, mr_buffer *out) {
    open_message(response, out);
    for (size_t i = 0; i < mr_part_count(response); i++) {
        const mr_content_part *part = mr_part_at(response, i);
        if (part->kind == MR_PART_CALL && part->cut)
            continue;
        mr_put(out, ",");
        put_block(response, part, true, out);
    }
    mr_put(out, "]");
    put_reason(response, out);
    put_usage_and_timings(response, out);
    mr_put(out, "}");
}

/* ---- The stream ---- */

static void open_block_event(const char *name, const mr_content_part *part, mr_buffer *out) {
    mr_open_event(name, out);
    MR_PUT(out, ",'index':?", part->index);
}

static void put_empty_event(const char *name, mr_buffer *out) {
    mr_open_event(name, out);
    mr_close_event(out);
}

static void begin(mr_response *response, mr_buffer *out) {
    mr_open_event("message_start", out);
    mr_put(out, ",'message':");
    open_message(response, out);
    mr_put(out, "],'stop_reason':null,'stop_sequence':null");
    put_usage(response->prompt_tokens, 0, 0, out);
    mr_put(out, "}");
    mr_close_event(out);
}

static void open_part(mr_response *response, const mr_content_part *part, mr_buffer *out) {
    open_block_event("content_block_start", part, out);
    mr_put(out, ",'content_block':");
    put_block(response, part, false, out);
    mr_close_event(out);
}

static void delta(mr_response *response, const mr_content_part *part, mr_text text, size_t first_logprob,
                  mr_buffer *out) {
    static const char *const types[] = {"thinking_delta", "text_delta", "input_json_delta"},
                             *const keys[] = {"thinking", "text", "partial_json"};
    (void)first_logprob;
    if (part->kind == MR_PART_REASONING && response->query->hide_reasoning && text.length)
        return;
    open_block_event("content_block_delta", part, out);
    MR_PUT(out, ",'delta':{'type':?,?:?}", types[part->kind], keys[part->kind], text);
    mr_close_event(out);
}

static void close_part(mr_response *response, const mr_content_part *part, mr_buffer *out) {
    if (part->kind == MR_PART_REASONING) {
        open_block_event("content_block_delta", part, out);
        mr_put(out, ",'delta':{'type':'signature_delta'");
        put_signature(response, part, out);
        mr_put(out, "}");
        mr_close_event(out);
    }
    open_block_event("content_block_stop", part, out);
    mr_close_event(out);
}

/* Claude Code drops a stream after 600 s of nothing but pings, which a long prompt or hidden thinking can
 * take. An empty delta starts that time anew. */
static void idle(mr_response *response, mr_buffer *out) {
    enum { PINGS_PER_DELTA = 24 };
    put_empty_event("ping", out);
    if (++response->position % PINGS_PER_DELTA == 0)
        mr_response_add_empty_delta(response, out);
}

static void end(mr_response *response, mr_buffer *out) {
    mr_open_event("message_delta", out);
    mr_put(out, ",'delta':{");
    put_reason(response, out);
    mr_put(out, "}");
    put_usage_and_timings(response, out);
    mr_close_event(out);
    put_empty_event("message_stop", out);
}

static void fail(mr_response *response, const mr_http_error *http_error, mr_buffer *out) {
    (void)response;
    mr_buffer_add(out, "event: error\ndata: ");
    mr_http_error_put_anthropic(http_error, out);
    mr_buffer_add(out, "\n\n");
}

const mr_api mr_messages_api = {.name = "messages",
                                .read = read_request,
                                .put_error = mr_http_error_put_anthropic,
                                .put_whole = put_whole,
                                .begin = begin,
                                .open = open_part,
                                .delta = delta,
                                .close = close_part,
                                .idle = idle,
                                .end = end,
                                .fail = fail,
                                .hidden_as_blob = true};
