/* Tool definitions, `tool_choice` and past tool calls. The forms of all APIs become OpenAI's nested
 * functions, which the model was trained on. */
#include "server/api/query.h"
#include "json/json.h"

#include <stdlib.h>

enum { MAX_TOOLS = 4096, MAX_NAMESPACE_BYTES = 1024 /* the name is repeated for each of its tools */ };

/* `flat` is left with the name that the model sees. */
static void flatten(mr_text name_space, mr_text name, mr_buffer *flat) {
    mr_buffer_append(flat, name_space);
    mr_join(flat, name_space.length && name_space.data[name_space.length - 1] == '_' ? "" : "__", name);
}

static mr_text keep_flat_name(mr_query *query, mr_text name_space, mr_text name) {
    if (!name_space.length)
        return name;
    mr_buffer flat = {0}, json = {0};
    flatten(name_space, name, &flat);
    MR_PUT(&json, "?", mr_buffer_text(&flat));
    json.failed |= flat.failed;
    mr_buffer_free(&flat);
    return mr_json_text(mr_query_keep(query, "a tool", &json));
}

/* A regular expression is enforced. A Lark grammar is only shown to the model: Codex always sends one. */
static void put_custom(const mr_field *tool, mr_buffer *out) {
    const mr_field format = mr_field_member(tool, "format"), grammar = mr_field_member(&format, "grammar");
    const mr_field *holder = grammar.value ? &grammar : &format;
    const mr_text definition = mr_get_text(holder, "definition");
    const bool regex = mr_text_is(mr_get_text(holder, "syntax"), "regex");
    mr_buffer help = {0};
    mr_buffer_add(&help, regex ? "^(?:" : "The whole input, as plain text.");
    mr_join(&help, regex ? "" : " It must follow this grammar:\n", definition);
    mr_buffer_add(&help, regex ? ")$" : "");
    MR_PUT(
        out,
        ",'parameters':{'type':'object','properties':{'input':{'type':'string',?:?}},'required':['input']}",
        regex ? "pattern" : "description", mr_buffer_text(&help));
    mr_put(out, regex ? ",'strict':true" : "");
    out->failed |= help.failed;
    mr_buffer_free(&help);
}

static void put_function(const mr_field *tool, mr_buffer *out) {
    json_object *parameters = mr_get_object(tool, "parameters"),
                *schema = mr_get_object(tool, "input_schema");
    bool strict = false;
    mr_get_flag(tool, "strict", &strict);
    if (parameters || schema)
        MR_PUT(out, ",'parameters':?", parameters ? parameters : schema);
    if (mr_json_count(mr_field_member(tool, "input_examples").value))
        MR_PUT(out, ",'examples':?", mr_field_member(tool, "input_examples").value);
    if (strict)
        mr_put(out, ",'strict':true");
}

/* Agents offer these hosted tools in every request, in case the vendor has them. */
static bool is_optional(mr_text type) {
    return mr_text_starts(type, mr_text_of("web_search")) ||
           mr_text_starts(type, mr_text_of("tool_search")) || mr_text_starts(type, mr_text_of("advisor_")) ||
           mr_text_is(type, "image_generation");
}

static void check_callers(const mr_field *tool) {
    const mr_field callers = mr_field_member(tool, "allowed_callers");
    bool direct = !callers.value;
    for (size_t i = 0; i < mr_field_count(&callers); i++)
        direct |= mr_text_is(mr_json_text(mr_field_item(&callers, i).value), "direct");
    if (!direct)
        mr_field_refuse(&callers, "must include direct: this server runs no code that could call a tool");
}

/* The description of a namespace leads that of its first tool. */
static void put_description(const mr_field *outer, mr_text name_space, mr_text description, mr_buffer *out) {
    mr_buffer text = {0};
    if (name_space.data && outer->index == 0)
        mr_buffer_append(&text, mr_get_text(outer->parent->parent, "description"));
    mr_join(&text, "\n\n", description);
    if (description.data || text.length)
        MR_PUT(out, ",'description':?", mr_buffer_text(&text));
    out->failed |= text.failed;
    mr_buffer_free(&text);
}

static size_t tool_count(const mr_query *query) {
    return MR_LENGTH(query->tools, mr_request_tool);
}

static mr_request_tool *tool_at(const mr_query *query, size_t index) {
    return &MR_LIST(query->tools, mr_request_tool)[index];
}

static void read_list(mr_query *query, const mr_field *list, mr_text name_space, mr_buffer *out);

static void read_tool(mr_query *query, const mr_field *outer, mr_text name_space, mr_buffer *out) {
    mr_text type = mr_get_text(outer, "type");
    if (mr_text_is(type, "namespace") && !name_space.data) {
        mr_field members = mr_field_member(outer, "tools");
        const mr_field field = mr_field_member(outer, "name");
        const mr_text name = mr_need_text(outer, "name");
        if (name.length > MAX_NAMESPACE_BYTES)
            mr_field_refuse(&field, "has %zu bytes, but may have at most %d", name.length,
                            MAX_NAMESPACE_BYTES);
        else
            read_list(query, &members, name, out);
        return;
    }
    const bool search =
        mr_text_is(type, MR_TOOL_SEARCH) && mr_text_is(mr_get_text(outer, "execution"), "client");
    if (type.data && !search && !mr_text_is(type, "function") && !mr_text_is(type, "custom")) {
        query->hosted_search |= mr_text_starts(type, mr_text_of(MR_TOOL_SEARCH));
        const mr_field field = mr_field_member(outer, "type");
        if (!is_optional(type))
            mr_field_refuse(&field,
                            "names a vendor's own tool, which this server lacks: declare it as a function");
        return;
    }
    check_callers(outer);

    mr_field nested = mr_field_member(outer, mr_text_is(type, "custom") ? "custom" : "function");
    const mr_field *fields = nested.value ? &nested : outer;
    mr_request_tool tool = {.name = search ? mr_text_of(MR_TOOL_SEARCH) : mr_need_text(fields, "name"),
                            .name_space = name_space,
                            .custom = mr_text_is(type, "custom") && !mr_get_object(fields, "input_schema"),
                            .search = search};
    mr_get_flag(outer, "defer_loading", &tool.deferred);
    mr_text description = mr_get_text(fields, "description");
    if (!tool.name.length)
        mr_field_refuse(fields, "has no name");
    if (tool_count(query) == MAX_TOOLS)
        mr_field_refuse(outer, "is beyond the limit of %d tools", MAX_TOOLS);
    mr_list_add(&query->tools, &tool, sizeof tool);
    if (nested.value && !tool.custom && !name_space.data) {
        mr_get_object(fields, "parameters");
        MR_PUT(out, ",?", outer->value);
        return;
    }
    const mr_text flat = keep_flat_name(query, name_space, tool.name);
    if (tool.custom)
        mr_list_add(&query->custom_names, &flat, sizeof flat);
    MR_PUT(out, ",{'type':'function','function':{'name':?", flat);
    put_description(outer, name_space, description, out);
    (tool.custom ? put_custom : put_function)(fields, out);
    mr_put(out, "}}");
}

static void read_list(mr_query *query, const mr_field *list, mr_text name_space, mr_buffer *out) {
    for (size_t i = 0; i < mr_field_count(list); i++) {
        mr_field tool = mr_field_item(list, i);
        read_tool(query, &tool, name_space, out);
    }
}

static void read_choice(mr_query *query) {
    mr_rules *rules = &query->rules;
    mr_field choice = mr_field_member(&query->body, "tool_choice");
    bool parallel = true, detailed = mr_field_is(&choice, json_type_object);
    mr_get_flag(&query->body, "parallel_tool_calls", &parallel);
    rules->single_call = !parallel;
    if (detailed)
        mr_get_flag(&choice, "disable_parallel_tool_use", &rules->single_call);

    mr_text mode = detailed ? mr_need_text(&choice, "type") : mr_json_text(choice.value);
    if (mr_text_is(mode, "none")) {
        rules->tool_choice = MR_TOOLS_NONE;
    } else if (mr_text_is(mode, "required") || mr_text_is(mode, "any")) {
        rules->tool_choice = MR_TOOLS_REQUIRED;
    } else if (detailed &&
               (mr_text_is(mode, "function") || mr_text_is(mode, "custom") || mr_text_is(mode, "tool"))) {
        mr_field nested = mr_field_member(&choice, mr_text_is(mode, "custom") ? "custom" : "function");
        rules->tool_choice = MR_TOOLS_NAMED;
        rules->tool_name = keep_flat_name(query, mr_get_text(&choice, "namespace"),
                                          mr_need_text(nested.value ? &nested : &choice, "name"));
    } else if (choice.value && !mr_text_is(mode, "auto")) {
        mr_field_refuse(&choice, "must be auto, none or required, or name one function");
    }
}

/* A deferred tool that the model has no way to find would vanish, so it is shown from the start. In Messages,
 * any of the client's tools may be the one that searches. */
static void settle_deferrals(mr_query *query, mr_field_site site) {
    bool searchable = false;
    for (size_t i = 0; i < tool_count(query); i++)
        searchable |= !tool_at(query, i)->deferred && (site == MR_IN_MESSAGES || tool_at(query, i)->search);
    for (size_t i = 0; i < tool_count(query); i++)
        tool_at(query, i)->deferred &= searchable && !query->hosted_search;
}

/* Responses may declare more tools among the input. They are shown there, unless they are the first: the
 * system turn must say how to call. */
static void read_additions(mr_query *query, mr_buffer *out) {
    const mr_field input = mr_field_member(&query->body, "input");
    for (size_t i = 0; mr_field_is(&input, json_type_array) && i < mr_field_count(&input); i++) {
        const mr_field item = mr_field_item(&input, i), tools = mr_field_member(&item, "tools");
        const mr_text type = mr_get_text(&item, "type");
        const bool found = mr_text_is(type, "tool_search_output");
        const size_t first = tool_count(query);
        if (found ? !mr_text_is(mr_get_text(&item, "execution"), "server")
                  : mr_text_is(type, "additional_tools"))
            read_list(query, &tools, (mr_text){0}, out);
        for (size_t t = first; t < tool_count(query); t++) {
            tool_at(query, t)->item = i + 1;
            tool_at(query, t)->deferred = (first && i) || (found && query->chat.keep_tools);
        }
    }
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
    return index ? tool_at(query, (size_t)json_object_get_int64(index)) : NULL;
}

/* A search may find a tool again. */
static bool offer(mr_query *query, size_t index) {
    const char *name = json_object_get_string(flat_name_at(query, index));
    const bool known = json_object_object_get(query->tool_indices, name);
    if (known && tool_at(query, index)->deferred)
        return true;
    json_object *definition = json_object_array_get_idx(query->definitions, index);
    if (json_object_array_add(query->chat.tools, definition) != 0)
        return false;
    json_object_get(definition);
    query->chat.deferred_tools += tool_at(query, index)->deferred;
    json_object *number = known ? NULL : json_object_new_int64((int64_t)index);
    if (known || (number && json_object_object_add(query->tool_indices, name, number) == 0))
        return true;
    json_object_put(number);
    return false;
}

/* Gives the chat its tools, the deferred ones last. If all are deferred, they are only part of the history.
 */
static void offer_tools(mr_query *query) {
    bool any_shown = false;
    for (size_t i = 0; i < tool_count(query); i++)
        any_shown |= !tool_at(query, i)->deferred;
    if (!any_shown || query->body.http_error->status)
        return;
    query->chat.tools = json_object_new_array();
    query->tool_indices = json_object_new_object();
    bool fits = query->chat.tools && query->tool_indices && !query->tools.failed;
    for (int deferred = 0; deferred < 2; deferred++)
        for (size_t i = 0; fits && i < tool_count(query); i++)
            fits = tool_at(query, i)->deferred != deferred || offer(query, i);
    if (!fits)
        mr_http_error_memory(query->body.http_error);
}

void mr_read_tools(mr_query *query, mr_field_site site) {
    mr_field list = mr_field_member(&query->body, "tools");
    /* Codex asks for a summary so. */
    query->chat.keep_tools = site == MR_IN_RESPONSES && list.value && !mr_field_count(&list);
    mr_buffer json = {0};
    mr_put(&json, "[");
    read_list(query, &list, (mr_text){0}, &json);
    settle_deferrals(query, site);
    read_additions(query, &json);
    mr_put(&json, "]");
    if (mr_field_count(&list) && !query->tools.length)
        mr_field_refuse(&list,
                        "has no tool that the client runs, and this server runs none: declare a function");
    query->definitions = mr_query_keep(query, "a tool", &json);
    if (query->custom_names.length)
        qsort(query->custom_names.data, MR_LENGTH(query->custom_names, mr_text), sizeof(mr_text),
              mr_text_compare);
    read_choice(query);
    for (size_t i = 0; !query->body.http_error->status && i < tool_count(query); i++)
        if (!tool_at(query, i)->item &&
            mr_text_equal(mr_json_text(flat_name_at(query, i)), query->rules.tool_name))
            tool_at(query, i)->deferred = false; /* it must be called, found or not */
    offer_tools(query);
}

mr_request_tool mr_query_tool(const mr_query *query, mr_text name) {
    for (size_t i = 0; query->chat.tools && i < tool_count(query); i++)
        if (mr_text_equal(mr_json_text(flat_name_at(query, i)), name))
            return *tool_at(query, i);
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
    const size_t index = (size_t)(tool - tool_at(query, 0));
    put_definitions(query, index, index + 1, text);
    return true;
}

void mr_introduce_declared_tools(mr_query *query, size_t item, mr_buffer *text) {
    size_t first = query->next_declared;
    while (first < tool_count(query) && tool_at(query, first)->item <= item)
        first++;
    size_t end = first;
    while (end < tool_count(query) && tool_at(query, end)->item == item + 1)
        end++;
    query->next_declared = end;
    if (end > first && tool_at(query, first)->deferred && !query->body.http_error->status)
        put_definitions(query, first, end, text);
}

static bool is_custom(const mr_query *query, mr_text name) {
    const size_t count = MR_LENGTH(query->custom_names, mr_text);
    return count && bsearch(&name, query->custom_names.data, count, sizeof name, mr_text_compare);
}

void mr_read_call(mr_query *query, const mr_field *call, mr_text id, mr_pending_message *pending) {
    const bool search = mr_text_is(mr_json_text(mr_field_member(call, "type").value), "tool_search_call");
    mr_text name = search ? mr_text_of(MR_TOOL_SEARCH)
                          : keep_flat_name(query, mr_get_text(call, "namespace"), mr_need_text(call, "name"));
    mr_field input = mr_field_member(call, "input");
    mr_field arguments = input.value ? input : mr_field_member(call, "arguments");
    mr_tool_call past = {name, arguments.value, id};
    if (mr_field_is(&arguments, json_type_string) && (input.value || is_custom(query, name))) {
        mr_buffer json = {0};
        MR_PUT(&json, "{'input':?}", arguments.value);
        past.arguments = mr_query_keep(query, "a tool", &json);
    } else if (arguments.value && !mr_field_is(&arguments, json_type_string) &&
               !mr_field_is(&arguments, json_type_object)) {
        mr_field_refuse(&arguments, "must be a string or an object");
    }
    mr_list_add(&pending->calls, &past, sizeof past);
    mr_read_id(id, pending);
}
