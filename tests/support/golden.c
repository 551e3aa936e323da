/* Reads the JSON files and float arrays of tests/golden. */
#include "support/golden.h"

#include "support/testing.h"

#include <stdio.h>
#include <string.h>

#define FOLDER MR_SOURCE_DIR "/tests/golden/"

json_object *golden_load(const char *name) {
    char path[1024];
    snprintf(path, sizeof path, FOLDER "%s.json", name);
    json_object *cases = json_object_from_file(path);
    if (!json_object_is_type(cases, json_type_array))
        fail_with("%s is missing or is not a JSON list", path);
    return cases;
}

json_object *golden_field(json_object *object, const char *key) {
    json_object *value = NULL;
    if (!json_object_object_get_ex(object, key, &value))
        fail_with("a golden case has no \"%s\"", key);
    return value;
}

json_object *golden_case(json_object *cases, const char *name) {
    for (size_t i = 0; i < json_object_array_length(cases); i++) {
        json_object *entry = json_object_array_get_idx(cases, i);
        if (strcmp(json_object_get_string(golden_field(entry, "name")), name) == 0)
            return entry;
    }
    fail_with("there is no golden case \"%s\"", name);
}

/* Returns the count, and writes the values if `out` is given. */
static size_t flatten(json_object *list, int32_t *out) {
    size_t count = 0;
    for (size_t i = 0; i < json_object_array_length(list); i++) {
        json_object *entry = json_object_array_get_idx(list, i);
        bool nested = json_object_is_type(entry, json_type_array);
        size_t length = nested ? json_object_array_length(entry) : 1;
        for (size_t j = 0; out && j < length; j++)
            out[count + j] = json_object_get_int(nested ? json_object_array_get_idx(entry, j) : entry);
        count += length;
    }
    return count;
}

int32_t *golden_integers(json_object *list, size_t *count) {
    int32_t *values = allocate(flatten(list, NULL), sizeof *values);
    size_t found = flatten(list, values);
    if (count)
        *count = found;
    return values;
}

float *golden_floats(json_object *array, size_t *count) {
    json_object *shape = golden_field(array, "shape");
    size_t wanted = 1;
    for (size_t i = 0; i < json_object_array_length(shape); i++)
        wanted *= json_object_get_uint64(json_object_array_get_idx(shape, i));
    long offset = (long)(json_object_get_uint64(golden_field(array, "offset")) * sizeof(float));

    char path[1024];
    snprintf(path, sizeof path, FOLDER "%s", json_object_get_string(golden_field(array, "file")));
    FILE *file = fopen(path, "rb");
    if (!file)
        fail_with("cannot open %s", path);
    float *values = allocate(wanted, sizeof *values);
    bool whole = fseek(file, offset, SEEK_SET) == 0 && fread(values, sizeof *values, wanted, file) == wanted;
    fclose(file);
    if (!whole)
        fail_with("%s is too short", path);
    if (count)
        *count = wanted;
    return values;
}
