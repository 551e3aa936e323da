/* From the input items of OpenAI's Responses API to messages. */
#include "server/api/reasoning_blob.h"
#include "server/api/responses.h"

#define STATELESS "this server stores nothing, so send the whole conversation in `input`"

static const char separator[] = "\n"; /* between a message's parts */

/* One turn of the assistant comes as several items: its reasoning, its text and each call. */
static mr_pending_message *assistant(mr_query *query, size_t index) {
    mr_pending_message *last = mr_query_last(query, MR_ROLE_ASSISTANT);
    return last ? last : mr_query_add(query, MR_ROLE_ASSISTANT, index);
}

static void read_message(mr_query *query, const mr_field *item) {
    mr_role role = mr_read_role(item);
    mr_pending_message *pending = role == MR_ROLE_ASSISTANT ? mr_query_last(query, role) : NULL;
    if (!pending || (pending->content.length && !pending->calls.length))
        pending = mr_query_add(query, role, item->index);
    mr_field content = mr_field_member(item, "content");
    mr_read_content(query, &content, separator, pending);
    mr_read_message_fields(query, item, pending);
}

static void read_reasoning(mr_query *query, const mr_field *item) {
    mr_pending_message *pending = assistant(query, item->index);
    if (pending->content.length || pending->calls.length || pending->reasoning.length)
        pending = mr_query_add(query, MR_ROLE_ASSISTANT, item->index);
    if (mr_reasoning_blob_decode(mr_get_text(item, "encrypted_content"), &pending->reasoning))
        return;
    mr_field content = mr_field_member(item, "content"), summary = mr_field_member(item, "summary");
    mr_pending_message thought = {.role = MR_ROLE_ASSISTANT, .content = pending->reasoning};
    mr_read_content(query, mr_field_count(&content) ? &content : &summary, separator, &thought);
    pending->reasoning = thought.content;
}

static void read_result(mr_query *query, const mr_field *item) {
    mr_pending_message *pending = mr_query_add(query, MR_ROLE_TOOL, item->index);
    mr_field output = mr_field_member(item, "output");
    pending->call_id = mr_get_text(item, "call_id");
    if (mr_field_is(&output, json_type_object))
        mr_json_write(&pending->content, output.value);
    else
        mr_read_content(query, &output, separator, pending);
}

static void read_search_result(mr_query *query, const mr_field *item) {
    mr_pending_message *pending = mr_query_add(query, MR_ROLE_TOOL, item->index);
    const mr_field tools = mr_field_member(item, "tools");
    pending->call_id = mr_get_text(item, "call_id");
    mr_introduce_declared_tools(query, item->index, &pending->content);
    if (!pending->content.length)
        mr_buffer_add(&pending->content,
                      mr_field_count(&tools) ? "The tools are available." : "No tool was found.");
}

static void read_additional_tools(mr_query *query, const mr_field *item) {
    mr_buffer text = {0};
    mr_introduce_declared_tools(query, item->index, &text);
    if (text.length || text.failed) {
        mr_pending_message *pending = mr_query_add(query, MR_ROLE_SYSTEM, item->index);
        mr_buffer_append(&pending->content, mr_buffer_text(&text));
        pending->content.failed |= text.failed;
    }
    mr_buffer_free(&text);
}

/* The records of the hosted tools that tools.c leaves out. */
static bool is_hosted(const mr_field *item, mr_text type) {
    return mr_text_is(type, "web_search_call") || mr_text_is(type, "image_generation_call") ||
           (mr_text_starts(type, mr_text_of("tool_search_")) &&
            mr_text_is(mr_get_text(item, "execution"), "server"));
}

static void read_item(mr_query *query, const mr_field *item) {
    mr_text type = mr_get_text(item, "type");
    if (is_hosted(item, type))
        return;
    if (!type.data || mr_text_is(type, "message"))
        read_message(query, item);
    else if (mr_text_is(type, "reasoning"))
        read_reasoning(query, item);
    else if (mr_text_is(type, "function_call") || mr_text_is(type, "custom_tool_call") ||
             mr_text_is(type, "tool_search_call"))
        mr_read_call(query, item, mr_get_text(item, "call_id"), assistant(query, item->index));
    else if (mr_text_is(type, "function_call_output") || mr_text_is(type, "custom_tool_call_output"))
        read_result(query, item);
    else if (mr_text_is(type, "tool_search_output"))
        read_search_result(query, item);
    else if (mr_text_is(type, "additional_tools"))
        read_additional_tools(query, item);
    else if (mr_text_is(type, "item_reference") || mr_text_is(type, "compaction"))
        mr_field_refuse(item, "stands for content that is kept elsewhere: " STATELESS);
    else
        mr_field_refuse(item, "has a type that is not supported: send messages, reasoning, and the calls and "
                              "outputs of function or custom tools");
    mr_pending_message *answer = mr_query_last(query, MR_ROLE_ASSISTANT);
    if (answer && !answer->answer_id)
        mr_read_id(mr_json_text(mr_field_member(item, "id").value), answer);
}

/* An item that a server wrote to its end, and not the start of an answer. */
static bool is_finished_output(const mr_field *item) {
    const mr_text status = mr_json_text(mr_field_member(item, "status").value);
    return status.data ? mr_text_is(status, "completed") : mr_field_member(item, "id").value != NULL;
}

void mr_read_input(mr_query *query) {
    mr_field input = mr_field_member(&query->body, "input");
    if (mr_field_is(&input, json_type_string)) {
        mr_buffer_append(&mr_query_add(query, MR_ROLE_USER, 0)->content, mr_json_text(input.value));
        return;
    }
    if (!mr_field_is(&input, json_type_array) || !mr_field_count(&input))
        mr_field_refuse(&input, "must be a string or a list of at least one item");
    for (size_t i = 0; i < mr_field_count(&input); i++) {
        mr_field item = mr_field_item(&input, i);
        read_item(query, &item);
        if (i + 1 == mr_field_count(&input) && is_finished_output(&item) &&
            !mr_field_member(&query->body, "continue_final_message").value)
            query->chat.continue_last = false;
    }
}

void mr_responses_read(mr_query *query) {
    const mr_field *body = &query->body;
    mr_read_settings(query, MR_IN_RESPONSES);
    mr_read_tools(query, MR_IN_RESPONSES);
    mr_read_system(query);
    mr_read_input(query);

    mr_field reasoning = mr_field_member(body, "reasoning"), include = mr_field_member(body, "include");
    mr_text summary = mr_get_text(&reasoning, "summary");
    summary = summary.data ? summary : mr_get_text(&reasoning, "generate_summary");
    query->summarise_reasoning = summary.length && !mr_text_is(summary, "none");
    mr_get_object(body, "metadata");
    for (size_t i = 0; i < mr_field_count(&include); i++) {
        mr_field item = mr_field_item(&include, i);
        query->reasoning_as_blob |= mr_text_is(mr_field_text(&item), "reasoning.encrypted_content");
        query->logprobs |= mr_text_is(mr_field_text(&item), "message.output_text.logprobs");
    }
}
