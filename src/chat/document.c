/* Reading a conversation from JSON, for the command line. */
#include "chat/document.h"

#include "base/numbers.h"
#include "json/json.h"

#include <stdlib.h>

/* What a message owns; all else stays in the JSON tree. */
typedef struct storage {
    mr_buffer joined_parts;
    mr_tool_call *calls;
} storage;

struct mr_document {
    mr_chat chat;
    mr_message *messages;
    storage *storage; /* one for each message */
};

#define refuse(error, ...) mr_fail(error, MORAINE_ERROR_ARGUMENT, __VA_ARGS__)

/* NULL if `object` is no object, or the member is absent or null. */
static json_object *member(json_object *object, const char *key) {
    return json_object_object_get(object, key);
}

static bool absent_or(json_object *value, json_type type) {
    return !value || json_object_is_type(value, type);
}

bool mr_effort_parse(mr_text name, mr_effort *effort) {
    static const struct {
        const char *name;
        mr_effort effort;
    } efforts[] = {{"low", MR_EFFORT_LOW},
                   {"medium", MR_EFFORT_MEDIUM},
                   {"high", MR_EFFORT_XHIGH},
                   {"xhigh", MR_EFFORT_XHIGH}};
    for (size_t i = 0; i < MR_COUNT(efforts); i++) {
        if (mr_text_is(name, efforts[i].name)) {
            *effort = efforts[i].effort;
            return true;
        }
    }
    return false;
}

static moraine_status read_role(json_object *role, size_t index, mr_message *message, moraine_error *error) {
    static const struct {
        const char *name;
        mr_role role;
    } roles[] = {{"system", MR_ROLE_SYSTEM},
                 {"developer", MR_ROLE_SYSTEM},
                 {"user", MR_ROLE_USER},
                 {"assistant", MR_ROLE_ASSISTANT},
                 {"tool", MR_ROLE_TOOL}};
    for (size_t i = 0; i < MR_COUNT(roles); i++) {
        if (mr_text_equal(mr_json_text(role), mr_text_of(roles[i].name))) {
            message->role = roles[i].role;
            return MORAINE_OK;
        }
    }
    return refuse(error, "messages[%zu].role must be system, developer, user, assistant or tool", index);
}

static moraine_status read_content(json_object *content, size_t index, mr_message *message, storage *owned,
                                   moraine_error *error) {
    message->content = mr_json_text(content);
    if (absent_or(content, json_type_string))
        return MORAINE_OK;
    if (!json_object_is_type(content, json_type_array))
        return refuse(error, "messages[%zu].content must be a string or a list of parts", index);
    for (size_t i = 0; i < json_object_array_length(content); i++) {
        json_object *text = member(json_object_array_get_idx(content, i), "text");
        if (!json_object_is_type(text, json_type_string))
            return refuse(error, "messages[%zu].content[%zu] is not a text part", index, i);
        mr_buffer_append(&owned->joined_parts, mr_json_text(text));
    }
    message->content = mr_buffer_text(&owned->joined_parts);
    return owned->joined_parts.failed ? mr_fail_memory(error, "a message") : MORAINE_OK;
}

static moraine_status read_calls(json_object *calls, size_t index, mr_message *message, storage *owned,
                                 moraine_error *error) {
    if (!absent_or(calls, json_type_array))
        return refuse(error, "messages[%zu].tool_calls must be a list", index);
    size_t count = mr_json_count(calls);
    if (count && !(owned->calls = calloc(count, sizeof *owned->calls)))
        return mr_fail_memory(error, "tool calls");
    for (size_t i = 0; i < count; i++) {
        json_object *call = json_object_array_get_idx(calls, i);
        mr_text id = mr_json_text(member(call, "id"));
        if (member(call, "function"))
            call = member(call, "function");
        json_object *name = member(call, "name"), *arguments = member(call, "arguments");
        if (!json_object_is_type(name, json_type_string))
            return refuse(error, "messages[%zu].tool_calls[%zu] has no function name", index, i);
        if (!absent_or(arguments, json_type_object) && !json_object_is_type(arguments, json_type_string))
            return refuse(error,
                          "the arguments of messages[%zu].tool_calls[%zu] must be an object or a string",
                          index, i);
        owned->calls[i] = (mr_tool_call){mr_json_text(name), arguments, id};
    }
    message->calls = owned->calls;
    message->call_count = count;
    return MORAINE_OK;
}

static moraine_status read_messages(json_object *list, mr_document *document, moraine_error *error) {
    size_t count = mr_json_count(list);
    if (count == 0)
        return refuse(error, "`messages` must be a list of at least one message");
    document->messages = calloc(count, sizeof *document->messages);
    document->storage = calloc(count, sizeof *document->storage);
    if (!document->messages || !document->storage)
        return mr_fail_memory(error, "the messages");
    document->chat.messages = document->messages;
    document->chat.message_count = count;
    for (size_t i = 0; i < count; i++) {
        json_object *source = json_object_array_get_idx(list, i);
        mr_message *message = &document->messages[i];
        MR_TRY(read_role(member(source, "role"), i, message, error));
        MR_TRY(read_content(member(source, "content"), i, message, &document->storage[i], error));
        message->call_id = mr_json_text(member(source, "tool_call_id"));
        if (message->role == MR_ROLE_ASSISTANT) {
            message->reasoning = mr_json_text(member(source, "reasoning_content"));
            MR_TRY(read_calls(member(source, "tool_calls"), i, message, &document->storage[i], error));
        }
    }
    return MORAINE_OK;
}

static moraine_status read_settings(json_object *root, mr_chat *chat, moraine_error *error) {
    json_object *thinking = member(root, "enable_thinking"), *effort = member(root, "reasoning_effort"),
                *preserve = member(root, "preserve_thinking"),
                *continued = member(root, "continue_final_message");
    chat->tools = member(root, "tools");
    if (!absent_or(chat->tools, json_type_array))
        return refuse(error, "`tools` must be a list");
    if (!absent_or(thinking, json_type_boolean) || !absent_or(preserve, json_type_boolean))
        return refuse(error, "`enable_thinking` and `preserve_thinking` must be true or false");
    if (!absent_or(continued, json_type_boolean))
        return refuse(error, "`continue_final_message` must be true or false");
    chat->continue_last = json_object_get_boolean(continued);
    chat->forget_reasoning = preserve && !json_object_get_boolean(preserve);
    chat->keep_reasoning = preserve && json_object_get_boolean(preserve);
    if (thinking && !json_object_get_boolean(thinking))
        chat->effort = MR_EFFORT_NONE;
    else if (effort && !mr_effort_parse(mr_json_text(effort), &chat->effort))
        return refuse(error, "`reasoning_effort` must be low, medium, high or xhigh");
    return MORAINE_OK;
}

moraine_status mr_document_read(json_object *root, mr_document **document, moraine_error *error) {
    mr_document *read = calloc(1, sizeof *read);
    if (!read)
        return mr_fail_memory(error, "a conversation");
    moraine_status status = read_messages(member(root, "messages"), read, error);
    if (status == MORAINE_OK)
        status = read_settings(root, &read->chat, error);
    if (status == MORAINE_OK)
        *document = read;
    else
        mr_document_free(read);
    return status;
}

void mr_document_free(mr_document *document) {
    if (!document)
        return;
    for (size_t i = 0; i < document->chat.message_count; i++) {
        mr_buffer_free(&document->storage[i].joined_parts);
        free(document->storage[i].calls);
    }
    free(document->messages);
    free(document->storage);
    free(document);
}

const mr_chat *mr_document_chat(const mr_document *document) {
    return &document->chat;
}
