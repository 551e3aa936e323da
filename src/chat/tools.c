/* Reading the types of tools' parameters from their schemas, and compiling the grammar of a call. */
#include "chat/tools.h"

#include "base/numbers.h"
#include "base/work.h"
#include "grammar/call_tags.h"
#include "grammar/schema.h"

#include <json-c/json.h>
#include <stdio.h>
#include <stdlib.h>

/* ---- Types. Any schema will do here: what is not understood allows everything. ---- */

enum { MAX_LEVELS = 16, SCHEMA_STEPS = 100 /* what one schema is to base/work.h */ };

typedef struct reader {
    json_object *root;
    size_t work_left; /* for all tools together */
    mr_buffer found;  /* of mr_parameter, whose names are borrowed */
} reader;

static bool proceed(reader *r, json_object *schema, int level) {
    if (!r->work_left || level == MAX_LEVELS || !json_object_is_type(schema, json_type_object))
        return false;
    r->work_left = mr_work_step(SCHEMA_STEPS) ? r->work_left - 1 : 0;
    return true;
}

static const char *const branch_keywords[] = {"allOf", "anyOf", "oneOf"};

static unsigned types_of(reader *r, json_object *schema, int level) {
    if (!proceed(r, schema, level))
        return MR_JSON_ANY;
    unsigned named = mr_schema_types(mr_keyword(schema, "type")), listed = 0;
    unsigned types =
        (named ? named : MR_JSON_ANY) & types_of(r, mr_schema_follow(r->root, schema), level + 1);
    json_object *constants = mr_keyword(schema, "enum"), *constant;
    for (size_t i = 0; i < MR_MIN(mr_json_count(constants), (size_t)256); i++)
        listed |= mr_type_of(json_object_array_get_idx(constants, i));
    if (json_object_object_get_ex(schema, "const", &constant))
        listed = mr_type_of(constant);
    types &= listed ? listed : MR_JSON_ANY;
    for (size_t k = 0; k < MR_COUNT(branch_keywords); k++) {
        json_object *branches = mr_keyword(schema, branch_keywords[k]);
        unsigned all = MR_JSON_ANY, any = 0;
        for (size_t i = 0; i < mr_json_count(branches) && r->work_left;
             i++, r->work_left -= r->work_left > 0) {
            unsigned branch = types_of(r, json_object_array_get_idx(branches, i), level + 1);
            all &= branch;
            any |= branch;
        }
        types &= k == 0 || !any ? all : any;
    }
    if (json_object_get_boolean(mr_keyword(schema, "nullable")))
        types |= MR_JSON_NULL;
    return types ? types : MR_JSON_ANY;
}

static void find_parameters(reader *r, json_object *schema, int level) {
    if (!proceed(r, schema, level))
        return;
    json_object *properties = mr_keyword(schema, "properties");
    if (json_object_is_type(properties, json_type_object)) {
        json_object_object_foreach(properties, name, property) {
            if (!r->work_left)
                return;
            r->work_left--;
            mr_parameter parameter = {{name, strnlen(name, 2 * (size_t)MR_NAME_BYTES)},
                                      types_of(r, property, 0)};
            mr_buffer_append(&r->found, (mr_text){(const char *)&parameter, sizeof parameter});
        }
    }
    find_parameters(r, mr_schema_follow(r->root, schema), level + 1);
    for (size_t k = 0; k < MR_COUNT(branch_keywords); k++) {
        json_object *branches = mr_keyword(schema, branch_keywords[k]);
        for (size_t i = 0; i < mr_json_count(branches) && r->work_left; i++, r->work_left -= r->work_left > 0)
            find_parameters(r, json_object_array_get_idx(branches, i), level + 1);
    }
}

static bool read_parameters(mr_arena *arena, reader *r, mr_tool *tool) {
    r->found.length = 0;
    find_parameters(r, r->root, 0);
    tool->other_types = types_of(r, mr_keyword(r->root, "additionalProperties"), 0);
    mr_parameter *found = (mr_parameter *)r->found.data;
    size_t count = r->found.length / sizeof *found;
    if (r->found.failed || !(tool->parameters = mr_arena_take(arena, count, sizeof *found)))
        return false;
    if (count)
        qsort(found, count, sizeof *found, mr_text_compare);
    for (size_t i = 0; i < count; i++) {
        if (i == 0 || !mr_text_equal(found[i - 1].name, found[i].name))
            tool->parameters[tool->parameter_count++].name = mr_arena_copy(arena, found[i].name);
        mr_parameter *parameter = &tool->parameters[tool->parameter_count - 1];
        parameter->types |= found[i].types;
        if (!parameter->name.data)
            return false;
    }
    return true;
}

static json_object *function_at(json_object *definitions, size_t index) {
    json_object *definition = json_object_array_get_idx(definitions, index);
    return mr_keyword(definition, "function") ? mr_keyword(definition, "function") : definition;
}

static json_object *schema_of(json_object *function) {
    json_object *parameters = mr_keyword(function, "parameters");
    return parameters ? parameters : mr_keyword(function, "input_schema");
}

static moraine_status read_tools(mr_arena *arena, json_object *definitions, mr_tools *tools,
                                 moraine_error *error) {
    reader r = {.work_left = 1 << 18};
    size_t count = mr_json_count(definitions);
    bool fits = (tools->list = mr_arena_take(arena, count, sizeof *tools->list));
    for (size_t i = 0; fits && i < count; i++) {
        json_object *function = function_at(definitions, i), *strict = mr_keyword(function, "strict");
        mr_tool *tool = &tools->list[tools->count++];
        tool->name = mr_arena_copy(arena, mr_json_text(mr_keyword(function, "name")));
        tool->index = i;
        tool->strict = mr_type_of(strict) == MR_JSON_BOOLEAN && json_object_get_boolean(strict);
        r.root = schema_of(function);
        fits = tool->name.data && read_parameters(arena, &r, tool);
    }
    mr_buffer_free(&r.found);
    if (!fits)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "`tools` is too large: offer fewer");
    qsort(tools->list, count, sizeof *tools->list, mr_text_compare);
    return MORAINE_OK;
}

void mr_tools_free(mr_tools *tools) {
    for (size_t i = 0; i < tools->count; i++)
        json_object_put(tools->list[i].schema);
}

const mr_tool *mr_tools_find(const mr_tools *tools, mr_text name) {
    return bsearch(&name, tools->list, tools->count, sizeof *tools->list, mr_text_compare);
}

const mr_parameter *mr_tool_parameter(const mr_tool *tool, mr_text name) {
    return tool ? bsearch(&name, tool->parameters, tool->parameter_count, sizeof(mr_parameter),
                          mr_text_compare)
                : NULL;
}

/* ---- Constrained calls ---- */

static void write_types(mr_buffer *out, unsigned types) {
    static const char *const names[] = {"null", "boolean", "integer", "number", "string", "array", "object"};
    mr_put(out, "{'type': [");
    for (size_t bit = 0; bit < MR_COUNT(names); bit++)
        if (types >> bit & 1)
            MR_PUT(out, ",?", names[bit]);
    mr_put(out, "]}");
}

/* The tool's schema, reduced to what can always be enforced. */
static void write_outline(mr_buffer *out, const mr_tool *tool, json_object *schema) {
    mr_put(out, "{'properties': {");
    for (size_t i = 0; i < tool->parameter_count; i++) {
        if (!mr_name_fits_tag(tool->parameters[i].name))
            continue;
        MR_PUT(out, ",?:", tool->parameters[i].name);
        write_types(out, tool->parameters[i].types);
    }
    mr_put(out, "}, 'required': [");
    json_object *required = mr_keyword(schema, "required"),
                *others = mr_keyword(schema, "additionalProperties");
    for (size_t i = 0; i < mr_json_count(required); i++) {
        mr_text name = mr_json_text(json_object_array_get_idx(required, i));
        if (mr_name_fits_tag(name))
            MR_PUT(out, ",?", name);
    }
    mr_put(out, "]");
    bool open = others ? mr_type_of(others) != MR_JSON_BOOLEAN || json_object_get_boolean(others)
                       : schema && !tool->parameter_count && !mr_keyword(schema, "properties");
    if (open) {
        mr_put(out, ", 'additionalProperties': ");
        write_types(out, tool->other_types);
    }
    mr_put(out, "}");
}

static moraine_status constrain(mr_arena *arena, mr_tool *tool, json_object *schema, moraine_error *error) {
    char name[MR_NAME_BYTES + 32];
    if (!mr_name_fits_tag(tool->name))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "tools[%zu] needs a name of 1 to %d bytes, without < or >", tool->index,
                       MR_NAME_BYTES);
    snprintf(name, sizeof name, "the schema of tool `%s`", tool->name.data);
    if (tool->strict && schema) {
        bool partial = false;
        MR_TRY(
            mr_grammar_compile_partly(arena, schema, MR_STYLE_CALL, name, &tool->arguments, &partial, error));
        tool->schema = partial ? json_object_get(schema) : NULL;
        if (tool->arguments)
            return MORAINE_OK;
    }
    mr_buffer text = {0};
    json_object *outline = NULL;
    write_outline(&text, tool, schema);
    moraine_status status = text.failed ? mr_fail_memory(error, name)
                                        : mr_json_parse(mr_buffer_text(&text), name, &outline, error);
    if (status == MORAINE_OK)
        status = mr_grammar_compile(arena, outline, MR_STYLE_CALL, name, &tool->arguments, error);
    json_object_put(outline);
    mr_buffer_free(&text);
    return status;
}

static moraine_status constrain_calls(mr_arena *arena, json_object *definitions, const mr_tool *only,
                                      mr_tools *tools, moraine_error *error) {
    mr_word *headers = mr_arena_take(arena, tools->count, sizeof *headers);
    uint32_t count = 0;
    bool fits = headers;
    for (size_t i = 0; fits && i < tools->count; i++) {
        mr_tool *tool = &tools->list[i];
        if (i > 0 && mr_text_equal(tool[-1].name, tool->name))
            return mr_fail(error, MORAINE_ERROR_ARGUMENT, "tools[%zu] and tools[%zu] have the same name",
                           tool[-1].index, tool->index);
        if (only && tool != only)
            continue;
        MR_TRY(constrain(arena, tool, schema_of(function_at(definitions, tool->index)), error));
        char header[MR_NAME_BYTES + 32];
        snprintf(header, sizeof header, "\n" MR_FUNCTION_START "%s>", tool->name.data);
        headers[count] = (mr_word){.text = mr_arena_copy(arena, mr_text_of(header)), .then = tool->arguments};
        fits = headers[count++].text.data;
    }
    tools->call = fits ? mr_grammar_of_words(arena, headers, count) : NULL;
    return tools->call ? MORAINE_OK
                       : mr_fail(error, MORAINE_ERROR_ARGUMENT, "`tools` is too large: offer fewer");
}

moraine_status mr_tools_make(mr_arena *arena, json_object *definitions, const mr_rules *rules,
                             mr_tools *tools, moraine_error *error) {
    *tools = (mr_tools){0};
    MR_TRY(read_tools(arena, definitions, tools, error));
    bool named = rules->tool_choice == MR_TOOLS_NAMED,
         constrained = named || rules->tool_choice == MR_TOOLS_REQUIRED;
    const mr_tool *only = named ? mr_tools_find(tools, rules->tool_name) : NULL;
    if (constrained && !tools->count)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "`tool_choice` demands a call, but there are no `tools`");
    if (named && !only)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "`tool_choice` names `%.*s`, which is not among the `tools`",
                       mr_name_fits_tag(rules->tool_name) ? (int)rules->tool_name.length : 0,
                       rules->tool_name.length ? rules->tool_name.data : "");
    /* Beside JSON, a malformed call could not fall back to being text. */
    for (size_t i = 0; i < tools->count && rules->tool_choice == MR_TOOLS_AUTO; i++)
        constrained |= tools->list[i].strict || rules->json;
    return constrained ? constrain_calls(arena, definitions, only, tools, error) : MORAINE_OK;
}
