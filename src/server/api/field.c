/* Checking the types and ranges of a request's fields. */
#include "server/api/field.h"

#include "base/work.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

enum { ITEM_STEPS = 20 };
enum { MAX_OBJECTS = 250000 }; /* parsed, each takes most of a kilobyte */

mr_field mr_field_parse(mr_text body, mr_http_error *http_error) {
    mr_field field = {.http_error = http_error};
    moraine_error error;
    const moraine_status status = mr_json_parse_within(body, "the body", MAX_OBJECTS, &field.value, &error);
    if (mr_http_error_check(http_error, status, &error) && !mr_field_is(&field, json_type_object))
        mr_http_error_set(http_error, 400, NULL, "the body must be a JSON object");
    return field;
}

static void append_path(const mr_field *field, char *path, size_t size) {
    if (!field->parent)
        return;
    append_path(field->parent, path, size);
    size_t used = strlen(path);
    if (field->key)
        snprintf(path + used, size - used, "%s%s", used ? "." : "", field->key);
    else
        snprintf(path + used, size - used, "[%zu]", field->index);
}

void mr_field_refuse(const mr_field *field, const char *format, ...) {
    mr_http_error *http_error = field->http_error;
    if (http_error->status)
        return;
    char complaint[512], path[sizeof http_error->field] = "";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(complaint, sizeof complaint, format, arguments);
    va_end(arguments);
    append_path(field, path, sizeof path);
    memcpy(http_error->field, path, sizeof path);
    mr_http_error_set(http_error, 400, NULL, "`%s` %s", path, complaint);
}

/* Whether the field is there and has this type. */
static bool expect(const mr_field *field, json_type type, const char *what) {
    if (field->value && !mr_field_is(field, type))
        mr_field_refuse(field, "must be %s", what);
    return mr_field_is(field, type);
}

mr_field mr_field_member(const mr_field *object, const char *key) {
    bool present = expect(object, json_type_object, "an object");
    return (mr_field){present ? json_object_object_get(object->value, key) : NULL, object->http_error, object,
                      key, 0};
}

mr_field mr_field_item(const mr_field *list, size_t index) {
    mr_work_step(ITEM_STEPS);
    return (mr_field){json_object_array_get_idx(list->value, index), list->http_error, list, NULL, index};
}

size_t mr_field_count(const mr_field *list) {
    bool present = expect(list, json_type_array, "a list");
    return present && !list->http_error->status ? json_object_array_length(list->value) : 0;
}

mr_text mr_field_text(const mr_field *field) {
    if (!mr_field_is(field, json_type_string))
        mr_field_refuse(field, field->value ? "must be a string" : "is missing: it must be a string");
    return mr_json_text(field->value);
}

/* NAN for anything else. */
static double number_of(const mr_field *field) {
    bool numeric = mr_field_is(field, json_type_int) || mr_field_is(field, json_type_double);
    return numeric ? json_object_get_double(field->value) : NAN;
}

bool mr_field_integer(const mr_field *field, int64_t low, int64_t high, int64_t *value) {
    double number = number_of(field);
    if (number == floor(number) && number >= (double)low && number <= (double)high) {
        *value = mr_field_is(field, json_type_int) || fabs(number) < 0x1p63
                     ? json_object_get_int64(field->value)
                 : number < 0 ? low
                              : high;
        return true;
    }
    if (high == INT64_MAX && !(number > (double)high))
        mr_field_refuse(field, "must be a whole number, at least %" PRId64, low);
    else
        mr_field_refuse(field, "must be a whole number from %" PRId64 " to %" PRId64, low, high);
    return false;
}

mr_text mr_get_text(const mr_field *object, const char *key) {
    mr_field field = mr_field_member(object, key);
    return field.value ? mr_field_text(&field) : (mr_text){0};
}

mr_text mr_need_text(const mr_field *object, const char *key) {
    mr_field field = mr_field_member(object, key);
    return mr_field_text(&field);
}

json_object *mr_get_object(const mr_field *object, const char *key) {
    mr_field field = mr_field_member(object, key);
    return expect(&field, json_type_object, "an object") ? field.value : NULL;
}

bool mr_get_flag(const mr_field *object, const char *key, bool *value) {
    mr_field field = mr_field_member(object, key);
    if (!expect(&field, json_type_boolean, "true or false"))
        return false;
    *value = json_object_get_boolean(field.value);
    return true;
}

bool mr_get_integer(const mr_field *object, const char *key, int64_t low, int64_t high, int64_t *value) {
    mr_field field = mr_field_member(object, key);
    return field.value && mr_field_integer(&field, low, high, value);
}

bool mr_get_real(const mr_field *object, const char *key, double low, double high, double *value) {
    mr_field field = mr_field_member(object, key);
    double number = number_of(&field);
    bool sound = number >= low && number <= high;
    if (sound)
        *value = number;
    else if (field.value)
        mr_field_refuse(&field, "must be a number from %g to %g", low, high);
    return sound;
}
