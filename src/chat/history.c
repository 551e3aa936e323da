/* Repairs to a conversation's messages. */
#include "chat/history.h"

#include "json/json.h"

#include <ctype.h>
#include <stdlib.h>

static bool is_space(int32_t c) {
    return (c >= '\t' && c <= '\r') || (c >= 0x1c && c <= ' ') || c == 0x85 || c == 0xa0 || c == 0x1680 ||
           (c >= 0x2000 && c <= 0x200a) || c == 0x2028 || c == 0x2029 || c == 0x202f || c == 0x205f ||
           c == 0x3000;
}

mr_text mr_trim(mr_text text) {
    size_t start = 0, end = 0;
    for (size_t at = 0; at < text.length;) {
        int32_t code;
        size_t size = mr_utf8_next(mr_text_skip(text, at), &code);
        if (!is_space(code)) {
            start = end ? start : at;
            end = at + size;
        }
        at += size;
    }
    return end ? (mr_text){text.data + start, end - start} : (mr_text){0};
}

/* The length of the " name=value;" that `text` starts with, or 0. */
static size_t header_field(mr_text text) {
    size_t at = 0;
    while (at < text.length && text.data[at] == ' ')
        at++;
    while (at < text.length && (isalnum((unsigned char)text.data[at]) || text.data[at] == '_'))
        at++;
    if (at == text.length || text.data[at] != '=')
        return 0;
    while (at < text.length && !strchr("; \r\n", text.data[at]))
        at++;
    return at + (at < text.length && text.data[at] == ';');
}

mr_text mr_message_content(const mr_message *message) {
    mr_text content = mr_trim(message->content), header = mr_text_of("x-anthropic-billing-header:");
    if (message->role != MR_ROLE_SYSTEM || !mr_text_starts(content, header))
        return content;
    for (size_t size = header.length; size; size = header_field(content))
        content = mr_text_skip(content, size);
    return mr_trim(content);
}

moraine_status mr_call_arguments(const mr_tool_call *call, json_object **arguments, moraine_error *error) {
    json_object *given = call->arguments;
    *arguments = NULL;
    if (!given || json_object_is_type(given, json_type_object)) {
        *arguments = json_object_get(given);
        return MORAINE_OK;
    }
    if (json_object_is_type(given, json_type_string)) {
        mr_text text = mr_trim(mr_json_text(given));
        if (!text.length || mr_text_is(text, "null"))
            return MORAINE_OK;
        if (mr_json_parse(text, "the arguments", arguments, NULL) == MORAINE_ERROR_MEMORY)
            return mr_fail_memory(error, "a tool call");
        if (json_object_is_type(*arguments, json_type_object))
            return MORAINE_OK;
        json_object_put(*arguments);
    }
    *arguments = json_object_new_object();
    if (*arguments && json_object_object_add(*arguments, "arguments", given) == 0) {
        json_object_get(given);
        return MORAINE_OK;
    }
    json_object_put(*arguments);
    *arguments = NULL;
    return mr_fail_memory(error, "a tool call");
}

typedef struct call_entry {
    mr_text id; /* first, for mr_text_compare */
    size_t call;
    const mr_message *result;
} call_entry;

static int by_call(const void *left, const void *right) {
    const call_entry *a = left, *b = right;
    return (a->call > b->call) - (a->call < b->call);
}

/* False unless each result has a call of its own, which an id names without doubt. */
static bool pair_up(call_entry *entries, size_t calls, const mr_message **results, size_t count) {
    qsort(entries, calls, sizeof *entries, mr_text_compare);
    for (size_t i = 1; i < calls; i++)
        if (mr_text_equal(entries[i - 1].id, entries[i].id))
            return false;
    for (size_t i = 0; i < count; i++) {
        call_entry *entry = bsearch(&results[i]->call_id, entries, calls, sizeof *entries, mr_text_compare);
        if (!entry || entry->result)
            return false;
        entry->result = results[i];
    }
    return true;
}

/* The template has no ids: the model pairs results with calls by their position. */
static moraine_status order_results(const mr_message *answer, const mr_message **results, size_t count,
                                    moraine_error *error) {
    call_entry *entries = calloc(answer->call_count, sizeof *entries);
    if (!entries)
        return mr_fail_memory(error, "tool calls");
    for (size_t i = 0; i < answer->call_count; i++)
        entries[i] = (call_entry){.id = answer->calls[i].id, .call = i};
    if (pair_up(entries, answer->call_count, results, count)) {
        qsort(entries, answer->call_count, sizeof *entries, by_call);
        for (size_t i = 0; i < answer->call_count; i++)
            if (entries[i].result)
                *results++ = entries[i].result;
    }
    free(entries);
    return MORAINE_OK;
}

static bool is_empty_answer(const mr_message *message) {
    return message->role == MR_ROLE_ASSISTANT && !message->call_count && !mr_trim(message->content).length &&
           !mr_trim(message->reasoning).length;
}

moraine_status mr_history_arrange(const mr_chat *chat, mr_history *history, moraine_error *error) {
    const mr_message **list = calloc(chat->message_count, sizeof(const mr_message *));
    *history = (mr_history){.messages = list};
    if (!list)
        return mr_fail_memory(error, "the messages");
    size_t count = 0;
    for (size_t i = 0; i < chat->message_count; i++)
        if (!is_empty_answer(&chat->messages[i]))
            list[count++] = &chat->messages[i];
    const mr_message *last = &chat->messages[chat->message_count - 1];
    if (chat->continue_last && count && list[count - 1] == last && last->role == MR_ROLE_ASSISTANT &&
        !last->call_count)
        history->continued = list[--count];
    history->count = count;
    for (size_t i = 0, results; i < count; i += 1 + results) {
        results = 0;
        while (list[i]->call_count > 1 && i + 1 + results < count &&
               list[i + 1 + results]->role == MR_ROLE_TOOL)
            results++;
        if (results > 1)
            MR_TRY(order_results(list[i], list + i + 1, results, error));
    }
    return MORAINE_OK;
}

void mr_history_free(mr_history *history) {
    free(history->messages);
    *history = (mr_history){0};
}
