/* Inferring the type of a tool call's parameter, and writing it as JSON. */
#include "chat/arguments.h"

#include "base/numbers.h"
#include "chat/history.h"
#include "json/json.h"

#include <stdio.h>

/* Text that ends inside `false` or an escape fails validation at most this far from its end. */
enum { LONGEST_WORD = 8 };

void mr_arguments_start(mr_arguments *arguments, const mr_tool *tool) {
    arguments->tool = tool;
    arguments->count = 0;
    arguments->json.length = 0;
}

void mr_arguments_finish(mr_arguments *arguments) {
    mr_buffer_add(&arguments->json, arguments->count ? "}" : "{}");
}

void mr_arguments_free(mr_arguments *arguments) {
    mr_buffer_free(&arguments->json);
    mr_buffer_free(&arguments->value);
    mr_matcher_free(arguments->matcher);
}

static void become_string(mr_arguments *a) {
    if (!a->is_string)
        mr_buffer_add(&a->json, "\"");
    a->is_string = true;
}

void mr_arguments_open(mr_arguments *arguments, mr_text name) {
    mr_arguments *a = arguments;
    const mr_parameter *parameter = mr_tool_parameter(a->tool, name);
    a->types = parameter ? parameter->types : a->tool ? a->tool->other_types : MR_JSON_ANY;
    a->grammar = NULL;
    if (a->tool && a->tool->arguments) {
        char entry[2 * MR_NAME_BYTES + 2];
        snprintf(entry, sizeof entry, "%.*s>", (int)name.length, name.data);
        a->grammar = mr_shape_member(a->tool->arguments->shapes, mr_text_of(entry));
        a->types = a->grammar ? a->grammar->types : a->types;
    }
    a->value.length = a->written = 0;
    a->next_check = 2 * (size_t)LONGEST_WORD;
    a->is_string = false;
    mr_buffer_add(&a->json, a->count++ ? ", " : "{");
    mr_json_write_string(&a->json, name, false);
    mr_buffer_add(&a->json, ": ");
}

/* Checks at doubling lengths, which keeps the time linear. */
static bool must_be_string(mr_arguments *a) {
    static const struct {
        const char *starts;
        unsigned types;
    } others[] = {{"n", MR_JSON_NULL},  {"tf", MR_JSON_BOOLEAN}, {"-0123456789", MR_JSON_NUMBER},
                  {"[", MR_JSON_ARRAY}, {"{", MR_JSON_OBJECT},   {" \t\r\n", MR_JSON_ANY & ~MR_JSON_STRING}};
    mr_text value = mr_buffer_text(&a->value);
    if (!(a->types & MR_JSON_STRING) || !value.length)
        return false;
    bool may_be_other = false;
    for (size_t i = 0; i < MR_COUNT(others); i++)
        may_be_other |= (a->types & others[i].types) && strchr(others[i].starts, value.data[0]);
    if (!may_be_other || value.length < a->next_check)
        return !may_be_other;
    a->next_check = 2 * value.length;
    return mr_json_validate(value, MR_ANSWER_DEPTH).stopped + LONGEST_WORD < value.length;
}

static void write_string(mr_arguments *a, bool to_the_end) {
    mr_text rest = mr_text_skip(mr_buffer_text(&a->value), a->written);
    size_t whole = 0;
    while (whole < rest.length) {
        int32_t code;
        size_t size = mr_utf8_next(mr_text_skip(rest, whole), &code);
        if (code == MR_UTF8_CUT_SHORT && !to_the_end)
            break;
        whole += size;
    }
    become_string(a);
    mr_json_escape(&a->json, (mr_text){rest.data, whole}, false);
    a->written += whole;
}

void mr_arguments_stream(mr_arguments *arguments) {
    if (arguments->is_string || must_be_string(arguments))
        write_string(arguments, false);
}

/* A constrained value fits its schema as a string or as something else, and it may look like the other. */
static bool fits_as_json(mr_arguments *a, mr_text text) {
    if (!a->matcher && !(a->matcher = mr_matcher_new())) {
        a->json.failed = true;
        return false;
    }
    mr_matcher_start(a->matcher, a->grammar, MR_JSON_STRING);
    return mr_matcher_accept(a->matcher, text) && mr_matcher_complete(a->matcher);
}

/* The value as JSON text, or empty if it is a string. One of the wrong type is passed on for the tool to
 * refuse. */
static mr_text as_json(mr_arguments *a) {
    static const char *const python[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    mr_text whole = mr_buffer_text(&a->value), text = mr_trim(whole);
    unsigned type = mr_json_validate(text, MR_ANSWER_DEPTH).type;
    if (a->types & MR_JSON_STRING) {
        bool other = type && type != MR_JSON_STRING && mr_json_validate(whole, MR_ANSWER_DEPTH).type &&
                     (a->grammar ? fits_as_json(a, whole) : (type & a->types) != 0);
        return other ? text : (mr_text){0};
    }
    for (size_t i = 0; i < MR_COUNT(python); i++)
        if (mr_text_is(text, python[i][0]))
            return mr_text_of(python[i][1]);
    return type ? text : (mr_text){0};
}

void mr_arguments_close(mr_arguments *arguments) {
    mr_text json = arguments->is_string ? (mr_text){0} : as_json(arguments);
    if (!json.length)
        write_string(arguments, true);
    mr_buffer_append(&arguments->json, json.length ? json : mr_text_of("\""));
}
