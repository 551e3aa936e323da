/* A query's lifetime, and its list of messages. */
#include "server/api/query.h"

#include "base/numbers.h"
#include "base/os_process.h"

/* Clients add system messages, and the start of the answer, after the one that they want answered. */
static size_t find_newest(json_object *body) {
    json_object *list = json_object_object_get(body, "messages");
    list = list ? list : json_object_object_get(body, "input");
    for (size_t i = mr_json_count(list); i-- > 0;) {
        const mr_text role = mr_json_text(json_object_object_get(json_object_array_get_idx(list, i), "role"));
        if (!mr_text_is(role, "system") && !mr_text_is(role, "developer") && !mr_text_is(role, "assistant"))
            return i;
    }
    return 0;
}

void mr_query_open(mr_query *query, const mr_api_defaults *defaults, mr_text body,
                   mr_http_error *http_error) {
    *query = (mr_query){.defaults = defaults,
                        .body = mr_field_parse(body, http_error),
                        .chat = {.max_tokens = MR_MAX_COUNTED_TOKENS},
                        .rules = {.default_budget = defaults->think_budget},
                        .thinking = defaults->thinking,
                        .effort = defaults->effort,
                        .sampling = defaults->sampling,
                        .seed = -1};
    query->newest = find_newest(query->body.value);
    if (!mr_entropy(&query->chat.answer_id, sizeof query->chat.answer_id))
        mr_http_error_set(http_error, 500, NULL,
                          "the system gives no random bytes for the answer's id: try again");
}

static void free_pending(mr_pending_message *pending) {
    for (size_t i = 0; i < MR_LENGTH(pending->pictures, mr_attachment); i++)
        moraine_picture_free(MR_LIST(pending->pictures, mr_attachment)[i].picture);
    mr_buffer_free(&pending->pictures);
    mr_buffer_free(&pending->content);
    mr_buffer_free(&pending->reasoning);
    mr_buffer_free(&pending->calls);
}

void mr_query_free(mr_query *query) {
    for (size_t i = 0; i < MR_LENGTH(query->pending_messages, mr_pending_message); i++)
        free_pending(&MR_LIST(query->pending_messages, mr_pending_message)[i]);
    free_pending(&query->spare);
    for (size_t i = 0; i < MR_LENGTH(query->owned, json_object *); i++)
        json_object_put(MR_LIST(query->owned, json_object *)[i]);
    mr_buffer *lists[] = {
        &query->pending_messages, &query->messages, &query->tools, &query->stops, &query->owned,
        &query->custom_names};
    for (size_t i = 0; i < MR_COUNT(lists); i++)
        mr_buffer_free(lists[i]);
    moraine_tokens_free(&query->tokens);
    json_object_put(query->tool_indices);
    json_object_put(query->chat.tools);
    json_object_put(query->body.value);
}

json_object *mr_query_keep(mr_query *query, const char *name, mr_buffer *json) {
    json_object *value = NULL;
    moraine_error error;
    if (!json->failed)
        mr_http_error_check(query->body.http_error, mr_json_parse(mr_buffer_text(json), name, &value, &error),
                            &error);
    mr_list_add(&query->owned, &value, sizeof(json_object *));
    if (json->failed || query->owned.failed) {
        mr_http_error_memory(query->body.http_error);
        json_object_put(value);
        value = NULL;
    }
    mr_buffer_free(json);
    return value;
}

static void check_continuation(mr_query *query) {
    const mr_field field = mr_field_member(&query->body, "continue_final_message");
    const mr_pending_message *last = mr_query_last(query, MR_ROLE_ASSISTANT);
    if (!query->raw && json_object_get_boolean(field.value) && (!last || last->calls.length))
        mr_field_refuse(&field, "needs a last message that is the assistant's and has no calls");
}

bool mr_query_finish(mr_query *query) {
    bool failed = query->pending_messages.failed || query->tools.failed || query->custom_names.failed ||
                  query->stops.failed;
    for (size_t i = 0; i < MR_LENGTH(query->pending_messages, mr_pending_message); i++) {
        const mr_pending_message *pending = &MR_LIST(query->pending_messages, mr_pending_message)[i];
        mr_message message = {.role = pending->role,
                              .content = mr_buffer_text(&pending->content),
                              .reasoning = mr_buffer_text(&pending->reasoning),
                              .calls = MR_LIST(pending->calls, mr_tool_call),
                              .call_count = MR_LENGTH(pending->calls, mr_tool_call),
                              .call_id = pending->call_id,
                              .answer_id = pending->answer_id,
                              .pictures = MR_LIST(pending->pictures, mr_attachment),
                              .picture_count = MR_LENGTH(pending->pictures, mr_attachment)};
        mr_list_add(&query->messages, &message, sizeof message);
        failed |= pending->content.failed || pending->reasoning.failed || pending->calls.failed ||
                  pending->pictures.failed;
    }
    if (failed || query->messages.failed)
        mr_http_error_memory(query->body.http_error);
    check_continuation(query);
    query->chat.messages = MR_LIST(query->messages, mr_message);
    query->chat.message_count = MR_LENGTH(query->messages, mr_message);
    query->chat.effort = query->thinking ? query->effort : MR_EFFORT_NONE;
    query->rules.stops = MR_LIST(query->stops, mr_text);
    query->rules.stop_count = MR_LENGTH(query->stops, mr_text);
    return !query->body.http_error->status;
}

/* ---- Messages ---- */

mr_pending_message *mr_query_add(mr_query *query, mr_role role, size_t source) {
    /* Agents attach the files that a tool has read to a message after its result. */
    const bool settled = role == MR_ROLE_TOOL || mr_query_last(query, MR_ROLE_TOOL) ||
                         (role != MR_ROLE_SYSTEM && source < query->newest);
    mr_list_add(&query->pending_messages,
                &(mr_pending_message){.role = role, .source = source, .settled = settled},
                sizeof(mr_pending_message));
    if (!query->pending_messages.failed)
        return mr_query_last(query, role);
    mr_http_error_memory(query->body.http_error);
    return &query->spare;
}

mr_pending_message *mr_query_last(mr_query *query, mr_role role) {
    size_t count = MR_LENGTH(query->pending_messages, mr_pending_message);
    mr_pending_message *pending_messages = MR_LIST(query->pending_messages, mr_pending_message);
    return count && pending_messages[count - 1].role == role ? &pending_messages[count - 1] : NULL;
}

size_t mr_query_source(const mr_query *query, size_t message) {
    size_t count = MR_LENGTH(query->pending_messages, mr_pending_message);
    const mr_pending_message *pending_messages = MR_LIST(query->pending_messages, mr_pending_message);
    return message < count ? pending_messages[message].source
           : count         ? pending_messages[count - 1].source + 1
                           : 0;
}
