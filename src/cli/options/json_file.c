/* Loads a JSON file that people edit, and finds the line of a key for error messages. */
#include "cli/options/json_file.h"

#include "cli/io/files.h"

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
    MR_TRY(mr_json_parse_lenient(mr_buffer_text(&file->text), file->name, &file->root, error));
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
