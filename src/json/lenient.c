/* JSON files that people edit, such as the config file. json-c's parser reads them, since it takes comments
 * and trailing commas; this file explains its errors. */
#include "json/json.h"

#include <json-c/json_tokener.h>
#include <limits.h>

/* json-c's own words leave the usual slips unexplained. `rest` starts where it stopped. */
static const char *explain(enum json_tokener_error problem, mr_text rest) {
    if (mr_text_starts(rest, mr_text_of("\u201c")) || mr_text_starts(rest, mr_text_of("\u201d")) ||
        mr_text_starts(rest, mr_text_of("\u201e")))
        return "a curly quotation mark, where JSON needs a straight one";
    switch (problem) {
    case json_tokener_success:
        return "more text follows the closing brace";
    case json_tokener_continue:
    case json_tokener_error_parse_eof:
        return "the file ends before a closing brace, bracket or quotation mark";
    case json_tokener_error_parse_object_value_sep:
    case json_tokener_error_parse_array:
        return "a comma is missing before this, or quotation marks around it";
    case json_tokener_error_parse_string:
        return "a backslash in a string must be doubled";
    case json_tokener_error_parse_unexpected:
    case json_tokener_error_parse_null:
    case json_tokener_error_parse_boolean:
    case json_tokener_error_parse_number:
        return "not a JSON value: words and sizes need quotation marks, and comments start with //";
    default:
        return json_tokener_error_desc(problem);
    }
}

moraine_status mr_json_parse_lenient(mr_text text, const char *name, json_object **value,
                                     moraine_error *error) {
    *value = NULL;
    if (text.length >= INT_MAX)
        return mr_fail(error, MORAINE_ERROR_FORMAT, "%s has %zu bytes, too many for JSON", name, text.length);
    json_tokener *tokener = json_tokener_new();
    if (!tokener)
        return mr_fail_memory(error, name);
    json_object *root = json_tokener_parse_ex(tokener, text.data, (int)text.length);
    const size_t stopped = json_tokener_get_parse_end(tokener);
    if (json_tokener_get_error(tokener) == json_tokener_continue) /* a newline ends a last comment */
        root = json_tokener_parse_ex(tokener, "\n", 1);
    const enum json_tokener_error problem = json_tokener_get_error(tokener);
    json_tokener_free(tokener);
    if (problem == json_tokener_success && stopped == text.length) {
        *value = root;
        return MORAINE_OK;
    }
    json_object_put(root);
    size_t line = 1;
    for (size_t i = 0; i < stopped; i++)
        line += text.data[i] == '\n';
    return mr_fail(error, MORAINE_ERROR_FORMAT, "%s, line %zu: %s", name, line,
                   explain(problem, mr_text_skip(text, stopped)));
}
