/* Paths and the usual folders on Windows. */
#include "base/path.h"

#include <ctype.h>

static bool has_drive(const char *path) {
    return isalpha((unsigned char)path[0]) && path[1] == ':';
}

const char *mr_path_name(const char *path) {
    const char *name = has_drive(path) ? path + 2 : path;
    for (const char *at = name; *at; at++)
        if (*at == '/' || *at == '\\')
            name = at + 1;
    return name;
}

bool mr_path_is_absolute(const char *path) {
    return *path == '/' || *path == '\\' || has_drive(path);
}

/* Even the settings describe this PC, so nothing goes into the folder that roams with the user. */
mr_path mr_path_usual(mr_usual_folder folder) {
    const mr_path_rule rule = {folder == MR_FOLDER_HOME        ? "USERPROFILE"
                               : folder == MR_FOLDER_TEMPORARY ? "TEMP"
                                                               : "LOCALAPPDATA",
                               ""};
    return mr_path_from_environment(&rule, 1);
}
