/* Parses the lists of control vectors, and passes them to moraine_model_steer. */
#include "cli/options/control_vectors.h"

#include "base/numbers.h"
#include "base/path.h"

#include <math.h>
#include <stdlib.h>

enum { MAX_FILES = 64 };

/* Reads the item that starts at `*at`, and moves to the next, or to NULL. A name may hold colons. */
static bool parse_item(const char **at, bool scaled, mr_text *name, float *scale) {
    const char *start = *at, *end = start + strcspn(start, ",");
    *at = *end ? end + 1 : NULL;
    *name = (mr_text){start, (size_t)(end - start)};
    *scale = 1;
    if (!scaled)
        return name->length > 0;
    const char *number = end;
    while (number > start && number[-1] != ':')
        number--;
    if (number - start < 2 || number == end)
        return false;
    name->length = (size_t)(number - 1 - start);
    char *rest;
    *scale = strtof(number, &rest);
    return rest == end && isfinite(*scale);
}

bool mr_cvec_is_list(const char *list, bool scaled) {
    for (const char *at = list; at;)
        if (!parse_item(&at, scaled, &(mr_text){0}, &(float){0}))
            return false;
    return true;
}

typedef struct files {
    mr_path names[MAX_FILES];
    const char *paths[MAX_FILES];
    float scales[MAX_FILES];
    size_t count;
} files;

static moraine_status gather(const mr_repeated *lists, bool scaled, files *f, moraine_error *error) {
    for (size_t i = 0; i < lists->count; i++) {
        for (const char *at = lists->values[i]; at; f->count++) {
            if (f->count == MAX_FILES)
                return mr_fail(error, MORAINE_ERROR_ARGUMENT, "give at most %d control vectors", MAX_FILES);
            mr_text name;
            parse_item(&at, scaled, &name, &f->scales[f->count]);
            f->names[f->count] = mr_path_of("%.*s", (int)name.length, name.data);
            f->paths[f->count] = f->names[f->count].text;
        }
    }
    return MORAINE_OK;
}

static moraine_status apply(const mr_settings *settings, files *f, moraine_model *model,
                            moraine_error *error) {
    MR_TRY(gather(&settings->control_vectors, false, f, error));
    MR_TRY(gather(&settings->scaled_control_vectors, true, f, error));
    moraine_steering steering = MORAINE_STEERING_INIT;
    steering.paths = f->paths;
    steering.scales = f->scales;
    steering.count = f->count;
    steering.first_layer = settings->cvec_layers.first;
    steering.last_layer = settings->cvec_layers.last;
    steering.project = settings->cvec_project;
    steering.single_layer = settings->cvec_single_layer;
    return moraine_model_steer(model, &steering, error);
}

moraine_status mr_cvec_apply_settings(const mr_settings *settings, moraine_model *model,
                                      moraine_error *error) {
    if (!settings->control_vectors.count && !settings->scaled_control_vectors.count)
        return MORAINE_OK;
    files *f = calloc(1, sizeof *f);
    moraine_status status =
        f ? apply(settings, f, model, error) : mr_fail_memory(error, "the control vectors");
    free(f);
    return status;
}
