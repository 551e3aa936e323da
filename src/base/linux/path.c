/* Paths and the usual folders on Linux. */
#include "base/path.h"

#include <string.h>

const char *mr_path_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

bool mr_path_is_absolute(const char *path) {
    return *path == '/';
}

mr_path mr_path_usual(mr_usual_folder folder) {
    static const mr_path_rule rules[][2] = {
        [MR_FOLDER_HOME] = {{"HOME", ""}, {"HOME", ""}},
        [MR_FOLDER_STATE] = {{"XDG_STATE_HOME", ""}, {"HOME", "/.local/state"}},
        [MR_FOLDER_DATA] = {{"XDG_DATA_HOME", ""}, {"HOME", "/.local/share"}},
        [MR_FOLDER_CONFIG] = {{"XDG_CONFIG_HOME", ""}, {"HOME", "/.config"}},
        [MR_FOLDER_TEMPORARY] = {{"TMPDIR", ""}, {"TMPDIR", ""}},
    };
    const mr_path path = mr_path_from_environment(rules[folder], 2);
    return folder == MR_FOLDER_TEMPORARY && !path.text[0] ? mr_path_of("/tmp") : path;
}
