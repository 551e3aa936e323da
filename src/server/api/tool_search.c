/* Which of a request's tools the model sees, and where: in the system turn, or, if they are deferred, in the
 * message that finds them. */
#include "server/api/query.h"

/* A deferred tool that the model has no way to find would vanish, so it is shown from the start. In Messages,
 * any of the client's tools may be the one that searches. */
void mr_settle_deferrals(mr_query *query, mr_field_site site) {
    bool searchable = false;
    for (size_t i = 0; i < mr_tool_count(query); i++)
        searchable |=
            !mr_tool_at(query, i)->deferred && (site == MR_IN_MESSAGES || mr_tool_at(query, i)->search);
    for (size_t i = 0; i < mr_tool_count(query); i++)
        mr_tool_at(query, i)->deferred &= searchable && !query->hosted_search;
}

static json_object *flat_name_at(const mr_query *query, size_t index) {
    json_object *definition = json_object_array_get_idx(query->definitions, index);
    return json_object_object_get(json_object_object_get(definition, "function"), "name");
}

/* NULL if there is none. */
static mr_request_tool *find_tool(const mr_query *query, mr_text name) {
    mr_buffer key = {0};
    mr_buffer_append(&key, name);
    mr_buffer_append(&key, (mr_text){"", 1});
    json_object *index = key.failed ? NULL : json_object_object_get(query->tool_indices, key.data);
    if (key.failed)
        mr_http_error_memory(query->body.http_error);
    mr_buffer_free(&key);
    return index ? mr_tool_at(query, (size_t)json_object_get_int64(index)) : NULL;
}

/* A search may find a tool again. */
static bool offer(mr_query *query, size_t index) {
    const char *name = json_object_get_string(flat_name_at(query, index));
    const bool known = json_object_object_get(query->tool_indices, name);
    if (known && mr_tool_at(query, index)->deferred)
        return true;
    json_object *definition = json_object_array_get_idx(query->definitions, index);
    if (json_object_array_add(query->chat.tools, definition) != 0)
        return false;
    json_object_get(definition);
    query->chat.deferred_tools += mr_tool_at(query, index)->deferred;
    json_object *number = known ? NULL : json_object_new_int64((int64_t)index);
    if (known || (number && json_object_object_add(query->tool_indices, name, number) == 0))
        return true;
    json_object_put(number);
    return false;
}

/* Gives the chat its tools, the deferred ones last. If all are deferred, they are only part of the history.
 */
void mr_offer_tools(mr_query *query) {
    for (size_t i = 0; !query->body.http_error->status && i < mr_tool_count(query); i++)
        if (!mr_tool_at(query, i)->item &&
            mr_text_equal(mr_json_text(flat_name_at(query, i)), query->rules.tool_name))
            mr_tool_at(query, i)->deferred = false; /* it must be called, found or not */
    bool any_shown = false;
    for (size_t i = 0; i < mr_tool_count(query); i++)
        any_shown |= !mr_tool_at(query, i)->deferred;
    if (!any_shown || query->body.http_error->status)
        return;
    query->chat.tools = json_object_new_array();
    query->tool_indices = json_object_new_object();
    bool fits = query->chat.tools && query->tool_indices && !query->tools.failed;
    for (int deferred = 0; deferred < 2; deferred++)
        for (size_t i = 0; fits && i < mr_tool_count(query); i++)
            fits = mr_tool_at(query, i)->deferred != deferred || offer(query, i);
    if (!fits)
        mr_http_error_memory(query->body.http_error);
}

mr_request_tool mr_query_tool(const mr_query *query, mr_text name) {
    for (size_t i = 0; query->chat.tools && i < mr_tool_count(query); i++)
        if (mr_text_equal(mr_json_text(flat_name_at(query, i)), name))
            return *mr_tool_at(query, i);
    return (mr_request_tool){.name = name};
}

/* In the form of the system turn's list. */
static void put_definitions(const mr_query *query, size_t first, size_t end, mr_buffer *text) {
    mr_join(text, "\n", mr_text_of("You now have access to the following functions:\n<tools>\n"));
    for (size_t i = first; i < end; i++) {
        mr_json_write(text, json_object_array_get_idx(query->definitions, i));
        mr_buffer_add(text, "\n");
    }
    mr_buffer_add(text, "</tools>");
}

bool mr_introduce_tool(mr_query *query, mr_text name, mr_buffer *text) {
    mr_request_tool *tool = find_tool(query, name);
    if (!tool || !tool->deferred || tool->introduced)
        return false;
    tool->introduced = true;
    const size_t index = (size_t)(tool - mr_tool_at(query, 0));
    put_definitions(query, index, index + 1, text);
    return true;
}

void mr_introduce_declared_tools(mr_query *query, size_t item, mr_buffer *text) {
    size_t first = query->next_declared;
    while (first < mr_tool_count(query) && mr_tool_at(query, first)->item <= item)
        first++;
    size_t end = first;
    while (end < mr_tool_count(query) && mr_tool_at(query, end)->item == item + 1)
        end++;
    query->next_declared = end;
    if (end > first && mr_tool_at(query, first)->deferred && !query->body.http_error->status)
        put_definitions(query, first, end, text);
}
