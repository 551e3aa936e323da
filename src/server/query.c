#include "server/query.h"

#include "base/numbers.h"
#include "base/os_process.h"

#include <stdlib.h>

#define NOTE "[A sound, video or file was left out here: this model cannot read it.]"

void mr_query_open(mr_query *query, const mr_server_setup *setup, mr_text body, mr_fault *fault) {
    *query = (mr_query){.setup = setup,
                        .body = mr_field_parse(body, fault),
                        .chat = {.most_tokens = MR_MOST_COUNTED},
                        .thinking = setup->thinking,
                        .level = setup->effort,
                        .sampling = setup->sampling,
                        .seed = -1};
    if (!mr_entropy(&query->chat.answer_id, sizeof query->chat.answer_id))
        mr_fault_set(fault, 500, NULL, "the system gives no random bytes for the answer's id: try again");
}

static void free_draft(mr_draft *draft) {
    for (size_t i = 0; i < MR_LENGTH(draft->pictures, mr_attachment); i++)
        moraine_picture_free(MR_LIST(draft->pictures, mr_attachment)[i].picture);
    mr_buffer_free(&draft->pictures);
    mr_buffer_free(&draft->content);
    mr_buffer_free(&draft->reasoning);
    mr_buffer_free(&draft->calls);
}

void mr_query_free(mr_query *query) {
    for (size_t i = 0; i < MR_LENGTH(query->drafts, mr_draft); i++)
        free_draft(&MR_LIST(query->drafts, mr_draft)[i]);
    free_draft(&query->spare);
    for (size_t i = 0; i < MR_LENGTH(query->owned, json_object *); i++)
        json_object_put(MR_LIST(query->owned, json_object *)[i]);
    mr_buffer *lists[] = {&query->drafts, &query->messages, &query->tools,
                          &query->stops,  &query->owned,    &query->custom_names};
    for (size_t i = 0; i < MR_COUNT(lists); i++)
        mr_buffer_free(lists[i]);
    moraine_tokens_free(&query->tokens);
    json_object_put(query->body.value);
}

json_object *mr_query_keep(mr_query *query, mr_buffer *json) {
    json_object *value = NULL;
    moraine_error error;
    if (!json->failed)
        mr_fault_check(query->body.fault, mr_json_parse(mr_buffer_text(json), "a tool", &value, &error),
                       &error);
    mr_list_add(&query->owned, &value, sizeof(json_object *));
    if (json->failed || query->owned.failed) {
        mr_fault_memory(query->body.fault);
        json_object_put(value);
        value = NULL;
    }
    mr_buffer_free(json);
    return value;
}

bool mr_query_conclude(mr_query *query) {
    bool failed =
        query->drafts.failed || query->tools.failed || query->custom_names.failed || query->stops.failed;
    for (size_t i = 0; i < MR_LENGTH(query->drafts, mr_draft); i++) {
        const mr_draft *draft = &MR_LIST(query->drafts, mr_draft)[i];
        mr_message message = {.role = draft->role,
                              .content = mr_buffer_text(&draft->content),
                              .reasoning = mr_buffer_text(&draft->reasoning),
                              .calls = MR_LIST(draft->calls, mr_tool_call),
                              .call_count = MR_LENGTH(draft->calls, mr_tool_call),
                              .call_id = draft->call_id,
                              .answer_id = draft->answer_id,
                              .pictures = MR_LIST(draft->pictures, mr_attachment),
                              .picture_count = MR_LENGTH(draft->pictures, mr_attachment)};
        mr_list_add(&query->messages, &message, sizeof message);
        failed |=
            draft->content.failed || draft->reasoning.failed || draft->calls.failed || draft->pictures.failed;
    }
    if (failed || query->messages.failed)
        mr_fault_memory(query->body.fault);
    query->chat.messages = MR_LIST(query->messages, mr_message);
    query->chat.message_count = MR_LENGTH(query->messages, mr_message);
    query->chat.effort = query->thinking ? query->level : MR_EFFORT_NONE;
    query->rules.stops = MR_LIST(query->stops, mr_text);
    query->rules.stop_count = MR_LENGTH(query->stops, mr_text);
    return !query->body.fault->status;
}

/* ---- Messages ---- */

mr_draft *mr_query_add(mr_query *query, mr_role role, size_t source) {
    mr_list_add(&query->drafts, &(mr_draft){.role = role, .source = source}, sizeof(mr_draft));
    if (!query->drafts.failed)
        return mr_query_last(query, role);
    mr_fault_memory(query->body.fault);
    return &query->spare;
}

mr_draft *mr_query_last(mr_query *query, mr_role role) {
    size_t count = MR_LENGTH(query->drafts, mr_draft);
    mr_draft *drafts = MR_LIST(query->drafts, mr_draft);
    return count && drafts[count - 1].role == role ? &drafts[count - 1] : NULL;
}

size_t mr_query_source(const mr_query *query, size_t message) {
    size_t count = MR_LENGTH(query->drafts, mr_draft);
    const mr_draft *drafts = MR_LIST(query->drafts, mr_draft);
    return message < count ? drafts[message].source : count ? drafts[count - 1].source + 1 : 0;
}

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

void mr_read_id(mr_text id, mr_draft *draft) {
    enum { ANSWER_DIGITS = 16, DIGITS = ANSWER_DIGITS + 8 };
    char digits[DIGITS + 1] = "";
    if (id.length <= DIGITS || id.data[id.length - DIGITS - 1] != '_')
        return;
    memcpy(digits, id.data + id.length - DIGITS, DIGITS);
    if (strspn(digits, "0123456789abcdef") != DIGITS)
        return;
    digits[ANSWER_DIGITS] = 0;
    draft->answer_id = strtoull(digits, NULL, 16);
}

void mr_join(mr_buffer *text, const char *separator, mr_text part) {
    if (text->length && part.length)
        mr_buffer_add(text, separator);
    mr_buffer_append(text, part);
}

static bool is_picture(mr_text type) {
    return mr_text_is(type, "image") || mr_text_is(type, "image_url") || mr_text_is(type, "input_image");
}

static bool is_media(mr_text type) {
    static const char *const types[] = {"input_audio", "audio_url", "file",     "input_file",
                                        "document",    "video",     "video_url"};
    for (size_t i = 0; i < MR_COUNT(types); i++)
        if (mr_text_is(type, types[i]))
            return true;
    return false;
}

/* A picture parts two texts by itself. */
static void add_text(mr_draft *draft, mr_manner manner, mr_text text) {
    const size_t pictures = MR_LENGTH(draft->pictures, mr_attachment);
    const bool parted =
        pictures && MR_LIST(draft->pictures, mr_attachment)[pictures - 1].at == draft->content.length;
    mr_join(&draft->content, parted ? "" : manner.separator, text);
}

void mr_read_part(mr_query *query, const mr_field *part, mr_manner manner, mr_draft *draft) {
    if (mr_field_is(part, json_type_string)) {
        add_text(draft, manner, mr_json_text(part->value));
        return;
    }
    mr_text type = mr_get_text(part, "type");
    mr_field source = mr_field_member(part, "source"), inner = mr_field_member(part, "content");
    if (mr_text_is(type, "document") && mr_text_is(mr_get_text(&source, "type"), "text"))
        add_text(draft, manner, mr_need_text(&source, "data"));
    else if (is_picture(type))
        mr_read_picture(query, part, draft);
    else if (is_media(type) && draft->role == MR_ROLE_TOOL)
        mr_join(&draft->content, "\n", mr_text_of(NOTE));
    else if (is_media(type))
        mr_field_refuse(part, "is a sound, a video or a file, which this server cannot read: remove it");
    else if (mr_text_is(type, "search_result"))
        mr_read_content(query, &inner, manner, draft);
    else if (mr_text_is(type, "refusal"))
        add_text(draft, manner, mr_need_text(part, "refusal"));
    else if (!type.data || mr_text_is(type, "text") || mr_text_is(type, "input_text") ||
             mr_text_is(type, "output_text") || mr_field_member(part, "text").value)
        add_text(draft, manner, mr_need_text(part, "text"));
    else if (!manner.skips_unknown && draft->role != MR_ROLE_TOOL)
        mr_field_refuse(part, "has an unknown type: send a part of type text");
}

void mr_read_content(mr_query *query, const mr_field *content, mr_manner manner, mr_draft *draft) {
    if (mr_field_is(content, json_type_string)) {
        add_text(draft, manner, mr_json_text(content->value));
        return;
    }
    if (content->value && !mr_field_is(content, json_type_array))
        mr_field_refuse(content, "must be a string or a list of parts");
    for (size_t i = 0; i < mr_field_count(content); i++) {
        mr_field part = mr_field_item(content, i);
        mr_read_part(query, &part, manner, draft);
    }
}
