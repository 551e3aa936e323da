/* JSON files that people edit, which may have comments and trailing commas. */
#ifndef MR_CLI_OPTIONS_JSON_FILE_H
#define MR_CLI_OPTIONS_JSON_FILE_H

#include "json/json.h"

typedef struct mr_json_file {
    const char *name;
    mr_buffer text;
    json_object *root; /* an object */
} mr_json_file;

/* A file with nothing in it is an empty object. Free it even after a failure. */
moraine_status mr_json_file_read(const char *path, mr_json_file *file, moraine_error *error);
void mr_json_file_free(mr_json_file *file);
/* Where the member `key` is written, inside the top-level member `section` if that is not NULL. 0 if unknown.
 */
size_t mr_json_file_line(const mr_json_file *file, const char *section, const char *key);

#endif
