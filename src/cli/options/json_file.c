/* Parses an edited JSON file, and reports errors by line. */
#include "cli/options/json_file.h"

#include "cli/io/files.h"

#include <json-c/json_tokener.h>

static size_t line_at(const char *text, const char *at) {
    size_t line = 1;
    for (; text < at; text++)
        line += *text == '\n';
    return line;
}

static moraine_status refuse(const mr_json_file *file, const char *at, const char *cause,
                             moraine_error *error) {
    return mr_fail(error, MORAINE_ERROR_FORMAT, "%s, line %zu: %s", file->name, line_at(file->text.data, at),
                   cause);
}

/* Explains the common mistakes, for which json-c's own messages are unhelpful. */
static const char *explain(enum json_tokener_error problem, const char *at) {
    if (!strncmp(at, "\u201c", 3) || !strncmp(at, "\u201d", 3) || !strncmp(at, "\u201e", 3))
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

moraine_status mr_json_file_read(const char *path, mr_json_file *file, moraine_error *error) {
    *file = (mr_json_file){.name = mr_input_name(path)};
    MR_TRY(mr_input_read(path, &file->text, error));
    const char *text = file->text.data, *end = text + file->text.length;
    if (text + strlen(text) < end)
        return refuse(file, text + strlen(text), "a zero byte, as in UTF-16: save the file as UTF-8", error);
    if (text + strspn(text, " \t\r\n") == end) {
        file->root = json_object_new_object();
        return file->root ? MORAINE_OK : mr_fail_memory(error, file->name);
    }
    json_tokener *tokener = json_tokener_new();
    if (!tokener)
        return mr_fail_memory(error, file->name);
    file->root = json_tokener_parse_ex(tokener, text, (int)file->text.length);
    const char *at = text + json_tokener_get_parse_end(tokener);
    if (json_tokener_get_error(tokener) == json_tokener_continue) /* a newline ends a last comment */
        file->root = json_tokener_parse_ex(tokener, "\n", 1);
    enum json_tokener_error problem = json_tokener_get_error(tokener);
    json_tokener_free(tokener);
    if (problem != json_tokener_success || at < end)
        return refuse(file, at, explain(problem, at), error);
    if (!json_object_is_type(file->root, json_type_object))
        return refuse(file, text, "the file must be one JSON object, between { and }", error);
    return MORAINE_OK;
}

void mr_json_file_free(mr_json_file *file) {
    json_object_put(file->root);
    mr_buffer_free(&file->text);
    file->root = NULL;
}

/* json-c keeps no positions, so this looks for a quoted `key` before a colon. */
static const char *find_key(const char *from, const char *key) {
    size_t length = strlen(key);
    for (const char *at = from; (at = strchr(at, '"')); at++)
        if (!strncmp(at + 1, key, length) && at[length + 1] == '"' &&
            at[length + 2 + strspn(at + length + 2, " \t\r\n")] == ':')
            return at;
    return NULL;
}

size_t mr_json_file_line(const mr_json_file *file, const char *section, const char *key) {
    const char *from = section ? find_key(file->text.data, section) : file->text.data;
    const char *at = from ? find_key(from, key) : NULL;
    return at ? line_at(file->text.data, at) : 0;
}
