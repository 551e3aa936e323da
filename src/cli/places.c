#include "cli/places.h"

#include "base/numbers.h"
#include "base/path.h"

const char *mr_place(mr_place_id id) {
    static const mr_path_rule rules[MR_PLACES][3] = {
        [MR_PLACE_STATE] = {{"MORAINE_HOME", ""},
                            {"XDG_STATE_HOME", "/moraine"},
                            {"HOME", "/.local/state/moraine"}},
        [MR_PLACE_MODELS] = {{"MORAINE_HOME", "/models"},
                             {"XDG_DATA_HOME", "/moraine/models"},
                             {"HOME", "/.local/share/moraine/models"}},
        [MR_PLACE_CONFIG] = {{"MORAINE_HOME", "/config.json"},
                             {"XDG_CONFIG_HOME", "/moraine/config.json"},
                             {"HOME", "/.config/moraine/config.json"}},
    };
    static mr_path paths[MR_PLACES];
    paths[id] = mr_path_from_environment(rules[id], MR_COUNT(rules[id]));
    return paths[id].text[0] ? paths[id].text : NULL;
}
