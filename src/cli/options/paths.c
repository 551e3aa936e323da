/* Resolves the paths of the config, models and state. */
#include "cli/options/paths.h"

#include <stdlib.h>

const char *mr_user_path(mr_user_path_id id) {
    static const struct {
        mr_usual_folder usual;
        const char *below;
    } table[MR_USER_PATHS] = {[MR_USER_STATE] = {MR_FOLDER_STATE, ""},
                              [MR_USER_MODELS] = {MR_FOLDER_DATA, "/models"},
                              [MR_USER_CONFIG] = {MR_FOLDER_CONFIG, "/config.json"}};
    static mr_path paths[MR_USER_PATHS];
    const char *home = getenv("MORAINE_HOME");
    const mr_path usual = mr_path_usual(table[id].usual);
    if (home && *home)
        paths[id] = mr_path_of("%s%s", home, table[id].below);
    else
        paths[id] = usual.text[0] ? mr_path_of("%s/moraine%s", usual.text, table[id].below) : usual;
    return paths[id].text[0] ? paths[id].text : NULL;
}

mr_path mr_expand_home(const char *path) {
    const mr_path home = mr_path_usual(MR_FOLDER_HOME);
    return path[0] == '~' && path[1] == '/' && home.text[0] ? mr_path_of("%s%s", home.text, path + 1)
                                                            : mr_path_of("%s", path);
}
