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
    if (mr_tool_count(query) == MAX_TOOLS)
        mr_field_refuse(outer, "is beyond the limit of %d tools", MAX_TOOLS);
    mr_list_add(&query->tools, &tool, sizeof tool);
    if (nested.value && !search && !mr_text_is(type, "custom") && !name_space.data) {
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

/* Responses may declare more tools among the input. They are shown there, unless they are the first: the
 * system turn must say how to call. */
static void read_additions(mr_query *query, mr_buffer *out) {
    const mr_field input = mr_field_member(&query->body, "input");
    for (size_t i = 0; mr_field_is(&input, json_type_array) && i < mr_field_count(&input); i++) {
        const mr_field item = mr_field_item(&input, i), tools = mr_field_member(&item, "tools");
        const mr_text type = mr_get_text(&item, "type");
        const bool found = mr_text_is(type, "tool_search_output");
        const size_t first = mr_tool_count(query);
        if (found ? !mr_text_is(mr_get_text(&item, "execution"), "server")
                  : mr_text_is(type, "additional_tools"))
            read_list(query, &tools, (mr_text){0}, out);
        for (size_t t = first; t < mr_tool_count(query); t++) {
            mr_tool_at(query, t)->item = i + 1;
            mr_tool_at(query, t)->deferred = (first && i) || (found && query->chat.keep_tools);
        }
    }
}

void mr_read_tools(mr_query *query, mr_field_site site) {
    mr_field list = mr_field_member(&query->body, "tools");
    /* Codex asks for a summary so. */
    query->chat.keep_tools = site == MR_IN_RESPONSES && list.value && !mr_field_count(&list);
    mr_buffer json = {0};
    mr_put(&json, "[");
    read_list(query, &list, (mr_text){0}, &json);
    mr_settle_deferrals(query, site);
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
    mr_offer_tools(query);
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
