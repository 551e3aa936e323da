/* Paths as values, and the folders that the environment names. */
#ifndef MR_BASE_PATH_H
#define MR_BASE_PATH_H

#include <limits.h>
#include <stddef.h>

typedef struct mr_path {
    char text[PATH_MAX];
} mr_path;

/* Empty, which names no file, if the result is too long. */
mr_path mr_path_of(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* What follows the last slash. */
const char *mr_path_name(const char *path);

typedef struct mr_path_rule {
    const char *variable, *below;
} mr_path_rule;

/* Follows the first rule whose variable is set. Empty if none is. */
mr_path mr_path_from_environment(const mr_path_rule *rules, size_t count);

#endif
