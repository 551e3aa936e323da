/* Reading a request's messages and their content parts, in the forms of all APIs. */
#include "base/numbers.h"
#include "server/api/query.h"

#include <stdlib.h>

#define NOTE "[A sound, video or file was left out here: this model cannot read it.]"
#define UNKNOWN_NOTE "[A part of an unknown type was left out here.]"

mr_role mr_read_role(const mr_field *message) {
    mr_field field = mr_field_member(message, "role");
    mr_text role = mr_json_text(field.value);
    if (mr_text_is(role, "system") || mr_text_is(role, "developer"))
        return MR_ROLE_SYSTEM;
    if (mr_text_is(role, "assistant"))
        return MR_ROLE_ASSISTANT;
    if (mr_text_is(role, "tool"))
        return MR_ROLE_TOOL;
    if (!mr_text_is(role, "user"))
        mr_field_refuse(&field, "must be system, developer, user, assistant or tool");
    return MR_ROLE_USER;
}

void mr_read_id(mr_text id, mr_pending_message *pending) {
    enum { ANSWER_DIGITS = 16, DIGITS = ANSWER_DIGITS + 8 };
    char digits[DIGITS + 1] = "";
    if (id.length <= DIGITS || id.data[id.length - DIGITS - 1] != '_')
        return;
    memcpy(digits, id.data + id.length - DIGITS, DIGITS);
    if (strspn(digits, "0123456789abcdef") != DIGITS)
        return;
    digits[ANSWER_DIGITS] = 0;
    pending->answer_id = strtoull(digits, NULL, 16);
}

void mr_join(mr_buffer *text, const char *separator, mr_text part) {
    if (text->length && part.length)
        mr_buffer_add(text, separator);
    mr_buffer_append(text, part);
}

static bool is_picture(mr_text type) {
    return mr_text_is(type, "image") || mr_text_is(type, "image_url") || mr_text_is(type, "input_image");
}

static bool is_among(mr_text type, const char *const *types, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (mr_text_is(type, types[i]))
            return true;
    return false;
}

static bool is_media(mr_text type) {
    static const char *const types[] = {"input_audio", "audio_url", "file",     "input_file",
                                        "document",    "video",     "video_url"};
    return is_among(type, types, MR_COUNT(types));
}

/* What another vendor's server wrote for itself into a history, which a client cannot take back. */
static bool is_foreign_record(mr_text type) {
    static const char *const types[] = {"redacted_thinking",
                                        "server_tool_use",
                                        "web_search_tool_result",
                                        "web_fetch_tool_result",
                                        "tool_search_tool_result",
                                        "advisor_tool_result",
                                        "fallback"};
    return is_among(type, types, MR_COUNT(types));
}

/* An image between two texts needs no separator. */
static void add_text(mr_pending_message *pending, const char *separator, mr_text text) {
    const size_t pictures = MR_LENGTH(pending->pictures, mr_attachment);
    const bool separated =
        pictures && MR_LIST(pending->pictures, mr_attachment)[pictures - 1].at == pending->content.length;
    mr_join(&pending->content, separated ? "" : separator, text);
}

/* A document or a search result, after a line for each thing that is said about it. */
static void read_titled(mr_query *query, const mr_field *part, const char *separator,
                        mr_pending_message *pending) {
    static const char *const labels[][2] = {
        {"title", "Title: "}, {"source", "Source: "}, {"context", "Context: "}};
    mr_buffer head = {0};
    for (size_t i = 0; i < MR_COUNT(labels); i++) {
        const mr_text value = mr_json_text(mr_field_member(part, labels[i][0]).value);
        mr_join(&head, "\n", mr_text_of(value.length ? labels[i][1] : ""));
        mr_buffer_append(&head, value);
    }
    add_text(pending, separator, mr_buffer_text(&head));
    pending->content.failed |= head.failed;
    separator = head.length ? "\n" : separator;
    mr_buffer_free(&head);
    const mr_field source = mr_field_member(part, "source");
    const mr_field *holder = mr_field_is(&source, json_type_object) ? &source : part;
    const mr_field content =
        mr_field_member(holder, mr_text_is(mr_get_text(holder, "type"), "text") ? "data" : "content");
    if (!content.value)
        mr_field_refuse(&content, "is missing");
    mr_read_content(query, &content, separator, pending);
}

static bool is_titled(const mr_field *part, mr_text type) {
    if (!mr_text_is(type, "document"))
        return mr_text_is(type, "search_result");
    const mr_field source = mr_field_member(part, "source");
    const mr_text kind = mr_get_text(&source, "type");
    return mr_text_is(kind, "text") || mr_text_is(kind, "content");
}

/* A reference to a tool that the model has seen needs only its name. */
static void read_reference(mr_query *query, const mr_field *part, bool available,
                           mr_pending_message *pending) {
    const mr_field tool = mr_field_member(part, "tool");
    if (tool.value && !mr_text_is(mr_get_text(&tool, "type"), "tool_reference"))
        mr_field_refuse(&tool, "is not supported: put the tool into the request's `tools`, and refer to it");
    const mr_text name = tool.value ? mr_get_text(&tool, "name") : mr_get_text(part, "tool_name");
    if (!name.length || (available && mr_introduce_tool(query, name, &pending->content)))
        return;
    mr_join(&pending->content, "\n", mr_text_of("[The tool "));
    mr_buffer_append(&pending->content, name);
    mr_buffer_add(&pending->content, available ? " is available.]" : " is no longer available.]");
}

void mr_read_part(mr_query *query, const mr_field *part, const char *separator, mr_pending_message *pending) {
    if (mr_field_is(part, json_type_string)) {
        add_text(pending, separator, mr_json_text(part->value));
        return;
    }
    const mr_text type = mr_get_text(part, "type");
    if (!pending->settled)
        mr_refuse_unsupported(part, MR_IN_PART);
    if (is_titled(part, type))
        read_titled(query, part, separator, pending);
    else if (is_picture(type))
        mr_read_picture(query, part, pending);
    else if (is_media(type) && pending->settled)
        mr_join(&pending->content, "\n", mr_text_of(NOTE));
    else if (is_media(type))
        mr_field_refuse(part, "is a sound, a video or a file, which this server cannot read: remove it");
    else if (mr_text_is(type, "refusal"))
        add_text(pending, separator, mr_need_text(part, "refusal"));
    else if (mr_text_is(type, "tool_reference") || mr_text_is(type, "tool_addition"))
        read_reference(query, part, true, pending);
    else if (mr_text_is(type, "tool_removal"))
        read_reference(query, part, false, pending);
    else if (!type.data || mr_text_is(type, "text") || mr_text_is(type, "input_text") ||
             mr_text_is(type, "output_text") || mr_field_member(part, "text").value)
        add_text(pending, separator, mr_need_text(part, "text"));
    else if (pending->settled && !is_foreign_record(type))
        mr_join(&pending->content, "\n", mr_text_of(UNKNOWN_NOTE));
    else if (!is_foreign_record(type))
        mr_field_refuse(part, "has a type that is not supported here: send a part of type text");
}

void mr_read_content(mr_query *query, const mr_field *content, const char *separator,
                     mr_pending_message *pending) {
    if (mr_field_is(content, json_type_string)) {
        add_text(pending, separator, mr_json_text(content->value));
        return;
    }
    if (content->value && !mr_field_is(content, json_type_array))
        mr_field_refuse(content, "must be a string or a list of parts");
    for (size_t i = 0; i < mr_field_count(content); i++) {
        mr_field part = mr_field_item(content, i);
        mr_read_part(query, &part, separator, pending);
    }
}

static void read_assistant(mr_query *query, const mr_field *message, mr_pending_message *pending) {
    mr_text reasoning = mr_get_text(message, "reasoning_content");
    if (!reasoning.length)
        reasoning = mr_json_text(mr_field_member(message, "reasoning").value);
    if (!reasoning.length)
        reasoning = mr_json_text(mr_field_member(message, "thinking").value);
    mr_join(&pending->reasoning, "\n", reasoning);
    mr_join(&pending->content, "\n", mr_get_text(message, "refusal"));
    const mr_field calls = mr_field_member(message, "tool_calls");
    for (size_t i = 0; i < mr_field_count(&calls); i++) {
        mr_field call = mr_field_item(&calls, i);
        mr_field function = mr_field_member(&call, "function"), custom = mr_field_member(&call, "custom");
        mr_read_call(query,
                     function.value ? &function
                     : custom.value ? &custom
                                    : &call,
                     mr_get_text(&call, "id"), pending);
    }
}

void mr_read_message_fields(mr_query *query, const mr_field *message, mr_pending_message *pending) {
    mr_refuse_unsupported(message, MR_IN_MESSAGE);
    const mr_field config = mr_field_member(message, "output_config"),
                   effort = mr_field_member(&config, "effort"),
                   calls = mr_field_member(message, "tool_calls");
    mr_read_effort(query, &effort);
    if (pending->role == MR_ROLE_ASSISTANT)
        read_assistant(query, message, pending);
    else if (mr_field_count(&calls))
        mr_field_refuse(&calls, "may only be in a message of the assistant");
    if (pending->role == MR_ROLE_TOOL && !pending->call_id.data)
        pending->call_id = mr_get_text(message, "tool_call_id");

    /* The template has no place for a speaker's name, but the model must be able to tell users apart. */
    const mr_text name = pending->role == MR_ROLE_USER ? mr_get_text(message, "name") : (mr_text){0};
    if (!name.length)
        return;
    mr_buffer named = {.failed = pending->content.failed};
    mr_buffer_append(&named, name);
    mr_buffer_add(&named, ": ");
    for (size_t i = 0; i < MR_LENGTH(pending->pictures, mr_attachment); i++)
        MR_LIST(pending->pictures, mr_attachment)[i].at += named.length;
    mr_buffer_append(&named, mr_buffer_text(&pending->content));
    mr_buffer_free(&pending->content);
    pending->content = named;
}

static void read_verbosity(mr_query *query, const mr_field *object) {
    const mr_field field = mr_field_member(object, "verbosity");
    const mr_text level = mr_json_text(field.value);
    if (mr_text_is(level, "low") || mr_text_is(level, "high"))
        mr_buffer_add(&mr_query_add(query, MR_ROLE_SYSTEM, 0)->content,
                      mr_text_is(level, "low") ? "Keep your answers concise." : "Give detailed answers.");
    else if (field.value && !mr_text_is(level, "medium"))
        mr_field_refuse(&field, "must be low, medium or high");
}

void mr_read_system(mr_query *query) {
    const mr_field *body = &query->body;
    const mr_field system = mr_field_member(body, "system"), text = mr_field_member(body, "text");
    if (system.value)
        mr_read_content(query, &system, "\n", mr_query_add(query, MR_ROLE_SYSTEM, 0));
    const mr_text instructions = mr_get_text(body, "instructions");
    if (instructions.length)
        mr_buffer_append(&mr_query_add(query, MR_ROLE_SYSTEM, 0)->content, instructions);
    read_verbosity(query, body);
    read_verbosity(query, &text);
}
