#include "json/json.h"

#include "base/work.h"
#include "json/parse.h"
#include "json/validate.h"

#include <inttypes.h>
#include <json-c/json.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* A tree takes up to a kilobyte for each value. No prompt that fits a context has this many. */
enum { MOST_DEPTH = 128, MOST_VALUES = 1 << 20 };
enum { OBJECT_BYTES = 768, ARRAY_BYTES = 96, VALUE_BYTES = 160 }; /* of json-c's nodes, beside their text */
enum { VALUE_STEPS = 10, REAL_STEPS = 500 };

static moraine_status check(mr_text text, const char *name, moraine_error *error) {
    if (text.length >= INT_MAX)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s has %zu bytes, too many for JSON", name,
                       text.length);
    mr_json_scan syntax = mr_json_validate(text, MOST_DEPTH);
    if (!mr_work_step(0))
        return mr_fail_cancelled(error);
    if (syntax.too_deep)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "%s is nested too deep: more than %d levels at byte %zu", name, MOST_DEPTH,
                       syntax.stopped);
    if (!syntax.type)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s is not JSON: unexpected %s at byte %zu", name,
                       syntax.stopped == text.length ? "end of data" : "character", syntax.stopped);
    if (syntax.values > MOST_VALUES)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s holds %zu values, and the limit is %d", name,
                       syntax.values, MOST_VALUES);
    const size_t bytes =
        OBJECT_BYTES * syntax.objects + ARRAY_BYTES * syntax.arrays + VALUE_BYTES * syntax.values;
    return mr_work_reserve(bytes) ? MORAINE_OK : mr_fail_cancelled(error);
}

moraine_status mr_json_parse(mr_text text, const char *name, json_object **value, moraine_error *error) {
    *value = NULL;
    MR_TRY(check(text, name, error));
    return mr_tree_build(text, value) ? MORAINE_OK : mr_fail_memory(error, name);
}

size_t mr_json_count(json_object *list) {
    return json_object_is_type(list, json_type_array) ? json_object_array_length(list) : 0;
}

mr_text mr_json_text(json_object *value) {
    if (!json_object_is_type(value, json_type_string))
        return (mr_text){0};
    return (mr_text){json_object_get_string(value), (size_t)json_object_get_string_len(value)};
}

void mr_json_escape(mr_buffer *out, mr_text text, bool escape_all_controls) {
    static const char specials[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    while (text.length && !out->failed) {
        out->failed = !mr_work_step(2);
        int32_t code;
        size_t size = mr_utf8_next(text, &code);
        const char *special = memchr(specials, text.data[0], sizeof specials - 1);
        bool control = code < ' ' || (escape_all_controls && code >= 0x7f && code < 0xa0);
        char escape[12] = "";
        if (special)
            snprintf(escape, sizeof escape, "\\%c", letters[special - specials]);
        else if (control)
            snprintf(escape, sizeof escape, "\\u%04x", code < 0 ? 0xfffdU : (unsigned)code);
        mr_buffer_append(out, escape[0] ? mr_text_of(escape) : (mr_text){text.data, size});
        text = mr_text_skip(text, size);
    }
}

void mr_json_write_string(mr_buffer *out, mr_text text, bool escape_all_controls) {
    mr_buffer_add(out, "\"");
    mr_json_escape(out, text, escape_all_controls);
    mr_buffer_add(out, "\"");
}

/* Python's repr: the fewest digits that read back the same, with an exponent below 1e-4 and from 1e16. */
static void write_real(mr_buffer *out, json_object *number) {
    const double value = json_object_get_double(number);
    const char *spelling = json_object_get_userdata(number);
    if (!isfinite(value) || (spelling && !strpbrk(spelling, ".Ee"))) { /* no type holds it */
        mr_buffer_add(out, spelling ? spelling : "null");
        return;
    }
    char form[48];
    int decimals = 0;
    for (;; decimals++) {
        snprintf(form, sizeof form, "%.*e", decimals, value);
        if (decimals == 16 || strtod(form, NULL) == value)
            break;
    }
    int exponent = (int)strtol(strchr(form, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16)
        snprintf(form, sizeof form, "%.*f", decimals > exponent ? decimals - exponent : 1, value);
    mr_buffer_add(out, form);
}

static void write_whole(mr_buffer *out, json_object *value) {
    char form[24];
    if (json_object_get_int64(value) < 0)
        snprintf(form, sizeof form, "%" PRId64, json_object_get_int64(value));
    else
        snprintf(form, sizeof form, "%" PRIu64, json_object_get_uint64(value));
    mr_buffer_add(out, form);
}

/* The recursion is as deep as the tree, which the parser limits. */
void mr_json_write(mr_buffer *out, json_object *value) {
    const char *separator = "";
    out->failed |= !mr_work_step(json_object_is_type(value, json_type_double) ? REAL_STEPS : VALUE_STEPS);
    if (out->failed)
        return;
    switch (json_object_get_type(value)) {
    case json_type_null:
        mr_buffer_add(out, "null");
        break;
    case json_type_boolean:
        mr_buffer_add(out, json_object_get_boolean(value) ? "true" : "false");
        break;
    case json_type_int:
        write_whole(out, value);
        break;
    case json_type_double:
        write_real(out, value);
        break;
    case json_type_string:
        mr_json_write_string(out, mr_json_text(value), false);
        break;
    case json_type_array:
        mr_buffer_add(out, "[");
        for (size_t i = 0; i < json_object_array_length(value); i++, separator = ", ") {
            mr_buffer_add(out, separator);
            mr_json_write(out, json_object_array_get_idx(value, i));
        }
        mr_buffer_add(out, "]");
        break;
    case json_type_object:
        mr_buffer_add(out, "{");
        json_object_object_foreach(value, key, member) {
            mr_buffer_add(out, separator);
            mr_json_write_string(out, mr_text_of(key), false);
            mr_buffer_add(out, ": ");
            mr_json_write(out, member);
            separator = ", ";
        }
        mr_buffer_add(out, "}");
        break;
    }
}
