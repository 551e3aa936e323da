#include "cli/places.h"

#include "base/path.h"

#include <stdlib.h>

const char *mr_place(mr_place_id id) {
    static const struct {
        mr_usual_folder usual;
        const char *below;
    } places[MR_PLACES] = {[MR_PLACE_STATE] = {MR_FOLDER_STATE, ""},
                           [MR_PLACE_MODELS] = {MR_FOLDER_DATA, "/models"},
                           [MR_PLACE_CONFIG] = {MR_FOLDER_CONFIG, "/config.json"}};
    static mr_path paths[MR_PLACES];
    const char *home = getenv("MORAINE_HOME");
    const mr_path usual = mr_path_usual(places[id].usual);
    if (home && *home)
        paths[id] = mr_path_of("%s%s", home, places[id].below);
    else
        paths[id] = usual.text[0] ? mr_path_of("%s/moraine%s", usual.text, places[id].below) : usual;
    return paths[id].text[0] ? paths[id].text : NULL;
}
