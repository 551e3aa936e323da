/* The JSON writer: strings, trees and MR_PUT's patterns. */
#include "base/work.h"
#include "json/json.h"

#include <assert.h>
#include <inttypes.h>
#include <json-c/json.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { VALUE_STEPS = 10, REAL_STEPS = 500 }; /* for base/work.h */

/* ---- Strings ---- */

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

/* ---- Trees ---- */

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

static void write_integer(mr_buffer *out, json_object *value) {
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
        write_integer(out, value);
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

/* ---- Patterns ---- */

static void put_arg(mr_buffer *out, const mr_json_arg *arg) {
    char plain[32] = "null";
    switch (arg->kind) {
    case MR_AS_BOOL:
        snprintf(plain, sizeof plain, "%s", arg->integer ? "true" : "false");
        break;
    case MR_AS_SIGNED:
        snprintf(plain, sizeof plain, "%" PRId64, arg->integer);
        break;
    case MR_AS_UNSIGNED:
        snprintf(plain, sizeof plain, "%" PRIu64, arg->natural);
        break;
    case MR_AS_REAL:
        if (isfinite(arg->real))
            snprintf(plain, sizeof plain, "%.7g", arg->real);
        break;
    case MR_AS_TEXT:
        if (!arg->text.data)
            break;
        mr_json_write_string(out, arg->text, true);
        return;
    case MR_AS_TREE:
        mr_json_write(out, arg->tree);
        return;
    }
    mr_buffer_add(out, plain);
}

void mr_put_args(mr_buffer *out, const char *pattern, const mr_json_arg *args, size_t count) {
    if (*pattern == ',' && out->length && strchr("[{", out->data[out->length - 1]))
        pattern += 1 + (pattern[1] == ' ');
    size_t used = 0;
    mr_work_step(VALUE_STEPS * (1 + count));
    for (;; pattern++) {
        size_t plain = strcspn(pattern, "'?");
        mr_buffer_append(out, (mr_text){pattern, plain});
        pattern += plain;
        if (!*pattern)
            break;
        assert(*pattern == '\'' || used < count);
        if (*pattern == '\'')
            mr_buffer_add(out, "\"");
        else if (used < count)
            put_arg(out, &args[used++]);
    }
    assert(used == count);
}
