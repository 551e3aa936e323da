/* Paths as values, and the folders that the environment names. */
#ifndef MR_BASE_PATH_H
#define MR_BASE_PATH_H

#include <stdbool.h>
#include <stddef.h>

enum { MR_PATH_MAX = 4096 };

typedef struct mr_path {
    char text[MR_PATH_MAX];
} mr_path;

/* Empty, which names no file, if the result is too long. */
mr_path mr_path_of(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* What follows the last slash, or on Windows backslash. */
const char *mr_path_name(const char *path);
bool mr_path_is_absolute(const char *path);

typedef struct mr_path_rule {
    const char *variable, *below;
} mr_path_rule;

/* Follows the first rule whose variable is set. Empty if none is. */
mr_path mr_path_from_environment(const mr_path_rule *rules, size_t count);

typedef enum mr_usual_folder {
    MR_FOLDER_HOME,
    MR_FOLDER_STATE,
    MR_FOLDER_DATA,
    MR_FOLDER_CONFIG,
    MR_FOLDER_TEMPORARY
} mr_usual_folder;

/* Where this user's programs keep such things. Empty if the environment does not say. */
mr_path mr_path_usual(mr_usual_folder folder);

#endif
