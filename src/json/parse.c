/* The JSON parser: recursive descent, which checks the syntax, counts the values and builds the tree in one
 * pass. json-c's own parser will not do for requests. It accepts more than RFC 8259, such as NaN, cannot be
 * paused or cancelled, and in version 0.16 drops part of a string when RAM runs out.
 *
 * A tree takes up to a kilobyte for each value, some hundred times its text. So the first pass builds only so
 * many values, and merely counts the rest. A text that has more is read again, once its counts have passed
 * the limits and its RAM is reserved. */
#include "base/work.h"
#include "json/json.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>

enum {
    MAX_DEPTH = 128,
    MAX_VALUES = 1 << 20, /* no prompt that fits a context has this many */
    FIRST_PASS_VALUES = 1 << 14,
};
enum { OBJECT_BYTES = 768, ARRAY_BYTES = 96, VALUE_BYTES = 160 }; /* of json-c's nodes, beside their text */
enum { STRIDE = 1024, BYTES_PER_STEP = 4, SCAN_STEPS = 8, BUILD_STEPS = 30 }; /* for base/work.h */

typedef struct parser {
    mr_text rest;
    mr_json_scan scan;
    size_t max_built; /* values; from there on it only scans */
    size_t reserved;  /* bytes, for the tree */
    size_t run;       /* spaces and digits so far */
    mr_buffer scalar; /* the present string or number */
    bool out_of_memory;
} parser;

static bool is_building(const parser *p) {
    return p->scan.values <= p->max_built && !p->out_of_memory;
}

/* For the values that have been counted. */
static bool reserve_tree(parser *p) {
    const size_t bytes =
        OBJECT_BYTES * p->scan.objects + ARRAY_BYTES * p->scan.arrays + VALUE_BYTES * p->scan.values;
    if (bytes <= p->reserved)
        return true;
    if (!mr_work_reserve(bytes - p->reserved))
        return false;
    p->reserved = bytes;
    return true;
}

/* ---- Tokens ---- */

/* Takes the next byte if it is one of `choices`. */
static bool take(parser *p, const char *choices) {
    if (!p->rest.length || !p->rest.data[0] || !strchr(choices, p->rest.data[0]))
        return false;
    p->rest = mr_text_skip(p->rest, 1);
    return true;
}

static bool take_run(parser *p, const char *choices) {
    const size_t before = p->rest.length;
    while (take(p, choices) && (++p->run % STRIDE || mr_work_step(STRIDE)))
        continue;
    return p->rest.length < before;
}

static bool take_word(parser *p, const char *word) {
    if (!mr_text_starts(p->rest, mr_text_of(word)))
        return false;
    p->rest = mr_text_skip(p->rest, strlen(word));
    return true;
}

static void skip_spaces(parser *p) {
    take_run(p, " \t\r\n");
}

static bool take_after_spaces(parser *p, const char *choices) {
    skip_spaces(p);
    return take(p, choices);
}

/* ---- Strings ---- */

static bool take_hex4(parser *p, uint32_t *unit) {
    *unit = 0;
    for (int i = 0; i < 4; i++) {
        if (!take(p, "0123456789abcdefABCDEF"))
            return false;
        const uint32_t digit = (uint8_t)p->rest.data[-1];
        *unit = *unit << 4 | (digit <= '9' ? digit - '0' : (digit | 0x20) - 'a' + 10);
    }
    return true;
}

/* After the backslash. */
static bool take_escape(parser *p, uint32_t *code) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    if (take(p, letters)) {
        *code = (uint8_t)meanings[strchr(letters, p->rest.data[-1]) - letters];
        return true;
    }
    if (!take(p, "u") || !take_hex4(p, code))
        return false;
    if (*code < 0xd800 || *code > 0xdfff)
        return true;
    const mr_text after_first = p->rest;
    uint32_t low;
    if (*code < 0xdc00 && take_word(p, "\\u") && take_hex4(p, &low) && low >= 0xdc00 && low <= 0xdfff) {
        *code = 0x10000 + ((*code - 0xd800) << 10) + (low - 0xdc00);
    } else {
        p->rest = after_first;
        *code = 0xfffd;
    }
    return true;
}

static void append_utf8(mr_buffer *out, uint32_t code) {
    static const uint8_t leads[] = {0, 0, 0xc0, 0xe0, 0xf0};
    const size_t size = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    char bytes[4];
    for (size_t i = size; --i > 0; code >>= 6)
        bytes[i] = (char)(0x80 | (code & 0x3f));
    bytes[0] = (char)(leads[size] | code);
    mr_buffer_append(out, (mr_text){bytes, size});
}

/* The bytes at the start of `text` that stand for themselves in a string. It stops at about STRIDE. */
static size_t literal_bytes(mr_text text) {
    size_t at = 0;
    while (at < text.length && at < STRIDE) {
        int32_t code = (uint8_t)text.data[at];
        const size_t size = code < 0x80 ? 1 : mr_utf8_next(mr_text_skip(text, at), &code);
        if (code < ' ' || code == '"' || code == '\\')
            break;
        at += size;
    }
    return at;
}

/* After the opening quote. While it builds, it leaves the string and a zero byte in `out`. */
static bool parse_string(parser *p, mr_buffer *out) {
    const bool building = is_building(p);
    out->length = 0;
    for (;;) {
        const size_t size = literal_bytes(p->rest);
        if (building)
            mr_buffer_append(out, (mr_text){p->rest.data, size});
        p->rest = mr_text_skip(p->rest, size);
        if (!mr_work_step(2 + size / BYTES_PER_STEP))
            return false;
        if (size >= STRIDE)
            continue;
        const bool ends = take(p, "\"");
        uint32_t code = 0;
        if (!ends && !(take(p, "\\") && take_escape(p, &code)))
            return false;
        if (building)
            append_utf8(out, code);
        p->out_of_memory |= out->failed;
        if (ends)
            return true;
    }
}

/* ---- Numbers ---- */

static unsigned scan_number(parser *p) {
    static const char digits[] = "0123456789";
    take(p, "-");
    if (!take(p, "0") && !take_run(p, digits))
        return 0;
    const bool fraction = take(p, ".");
    if (fraction && !take_run(p, digits))
        return 0;
    if (!take(p, "eE"))
        return fraction ? MR_JSON_FRACTION : MR_JSON_INTEGER;
    take(p, "+-");
    return take_run(p, digits) ? MR_JSON_FRACTION : 0;
}

static json_object *new_number(parser *p, mr_text spelling, unsigned type) {
    p->scalar.length = 0;
    mr_buffer_append(&p->scalar, spelling);
    append_utf8(&p->scalar, 0);
    if (p->scalar.failed)
        return NULL;
    const char *number = p->scalar.data;
    errno = 0;
    const uint64_t integer =
        *number == '-' ? (uint64_t)strtoll(number, NULL, 10) : strtoull(number, NULL, 10);
    if (errno == ERANGE || type == MR_JSON_FRACTION)
        return json_object_new_double_s(strtod(number, NULL), number);
    return integer > INT64_MAX && *number != '-' ? json_object_new_uint64(integer)
                                                 : json_object_new_int64((int64_t)integer);
}

/* ---- Values. These return the type, or 0 at a mistake. The caller releases `*value` even then. ---- */

static unsigned parse_value(parser *p, unsigned depth_left, json_object **value);

/* `key` is NULL in an array. */
static bool parse_member(parser *p, unsigned depth_left, mr_buffer *key, json_object *container) {
    if (key && !(take_after_spaces(p, "\"") && parse_string(p, key) && take_after_spaces(p, ":")))
        return false;
    json_object *member = NULL;
    const bool valid = parse_value(p, depth_left, &member);
    if (valid && is_building(p)) {
        if ((key ? json_object_object_add(container, key->data, member)
                 : json_object_array_add(container, member)) == 0)
            return true;
        p->out_of_memory = true;
    }
    json_object_put(member);
    return valid;
}

/* After the opening bracket. */
static unsigned parse_container(parser *p, unsigned type, unsigned depth_left, json_object **value) {
    const bool is_object = type == MR_JSON_OBJECT;
    const char *closer = is_object ? "}" : "]";
    if (depth_left == 0) {
        p->scan.too_deep = true;
        return 0;
    }
    ++*(is_object ? &p->scan.objects : &p->scan.arrays);
    if (is_building(p)) {
        if (!reserve_tree(p))
            return 0;
        *value = is_object ? json_object_new_object() : json_object_new_array_ext(1);
        p->out_of_memory = !*value;
    }
    if (take_after_spaces(p, closer))
        return type;
    mr_buffer key = {0};
    bool valid;
    do
        valid = parse_member(p, depth_left - 1, is_object ? &key : NULL, *value);
    while (valid && take_after_spaces(p, ","));
    mr_buffer_free(&key);
    return valid && take(p, closer) ? type : 0;
}

static unsigned parse_scalar(parser *p, json_object **value) {
    const mr_text start = p->rest;
    const unsigned type = take(p, "\"") ? (parse_string(p, &p->scalar) ? MR_JSON_STRING : 0)
                          : take_word(p, "true") || take_word(p, "false") ? MR_JSON_BOOLEAN
                          : take_word(p, "null")                          ? MR_JSON_NULL
                                                                          : scan_number(p);
    if (!type || !is_building(p))
        return type;
    if (!reserve_tree(p))
        return 0;
    if (type == MR_JSON_STRING)
        *value = json_object_new_string_len(p->scalar.data, (int)p->scalar.length - 1);
    else if (type == MR_JSON_BOOLEAN)
        *value = json_object_new_boolean(start.data[0] == 't');
    else if (type != MR_JSON_NULL)
        *value = new_number(p, (mr_text){start.data, start.length - p->rest.length}, type);
    p->out_of_memory = !*value && type != MR_JSON_NULL;
    return type;
}

static unsigned parse_value(parser *p, unsigned depth_left, json_object **value) {
    p->scan.values++;
    if (!mr_work_step(is_building(p) ? BUILD_STEPS : SCAN_STEPS))
        return 0;
    if (take_after_spaces(p, "{"))
        return parse_container(p, MR_JSON_OBJECT, depth_left, value);
    return take(p, "[") ? parse_container(p, MR_JSON_ARRAY, depth_left, value) : parse_scalar(p, value);
}

/* One pass. Returns the tree if the text is valid and all of it was built. */
static json_object *parse_text(parser *p, mr_text text, unsigned max_depth) {
    json_object *root = NULL;
    p->rest = text;
    p->scan = (mr_json_scan){0};
    const unsigned type = parse_value(p, max_depth, &root);
    if (type)
        skip_spaces(p);
    p->scan.type = p->rest.length || !mr_work_step(0) ? 0 : type;
    p->scan.stopped = text.length - p->rest.length;
    mr_buffer_free(&p->scalar);
    if (p->scan.type && is_building(p))
        return root;
    json_object_put(root);
    return NULL;
}

mr_json_scan mr_json_validate(mr_text text, unsigned max_depth) {
    parser p = {0};
    parse_text(&p, text, max_depth);
    return p.scan;
}

static moraine_status check_pass(const parser *p, const char *name, size_t max_objects,
                                 moraine_error *error) {
    const mr_json_scan *scan = &p->scan;
    if (!mr_work_step(0))
        return mr_fail_cancelled(error);
    if (scan->objects > max_objects)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s has over %zu objects: send less", name,
                       max_objects);
    if (scan->too_deep)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "%s is nested too deep: more than %d levels at byte %zu", name, MAX_DEPTH,
                       scan->stopped);
    if (!scan->type)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s is not JSON: unexpected %s at byte %zu", name,
                       p->rest.length ? "character" : "end of data", scan->stopped);
    if (scan->values > MAX_VALUES)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s holds %zu values, and the limit is %d", name,
                       scan->values, MAX_VALUES);
    return p->out_of_memory ? mr_fail_memory(error, name) : MORAINE_OK;
}

moraine_status mr_json_parse_within(mr_text text, const char *name, size_t max_objects, json_object **value,
                                    moraine_error *error) {
    *value = NULL;
    if (text.length >= INT_MAX)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s has %zu bytes, too many for JSON", name,
                       text.length);
    parser p = {.max_built = FIRST_PASS_VALUES};
    json_object *root = parse_text(&p, text, MAX_DEPTH);
    moraine_status status = check_pass(&p, name, max_objects, error);
    if (status == MORAINE_OK && !is_building(&p)) {
        p.max_built = MAX_VALUES;
        root = reserve_tree(&p) ? parse_text(&p, text, MAX_DEPTH) : NULL;
        status = check_pass(&p, name, max_objects, error);
    }
    if (status == MORAINE_OK) {
        *value = root;
    } else {
        json_object_put(root);
        mr_work_release(p.reserved);
    }
    return status;
}

moraine_status mr_json_parse(mr_text text, const char *name, json_object **value, moraine_error *error) {
    return mr_json_parse_within(text, name, SIZE_MAX, value, error);
}
