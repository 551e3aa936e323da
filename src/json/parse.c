#include "json/parse.h"

#include "base/work.h"

#include <errno.h>
#include <stdlib.h>

enum { VALUE_STEPS = 30, BYTES_PER_STEP = 8, LONGEST_RUN = 1 << 16 };

typedef struct builder {
    const char *at, *end;
    mr_buffer spelt; /* a string or a number */
} builder;

/* The syntax is known to be right, so commas and colons tell nothing. Returns the byte after them. */
static char skip_separators(builder *b) {
    for (; strchr(" \t\r\n,:", *b->at); b->at++)
        mr_work_step(1);
    return *b->at;
}

static uint32_t read_hex(const char *digits) {
    return (uint32_t)strtoul((const char[]){digits[0], digits[1], digits[2], digits[3], 0}, NULL, 16);
}

/* After a \u. */
static uint32_t take_code(builder *b) {
    const uint32_t unit = read_hex(b->at);
    b->at += 4;
    if (unit < 0xd800 || unit > 0xdfff)
        return unit;
    const uint32_t low = unit < 0xdc00 && b->at[0] == '\\' && b->at[1] == 'u' ? read_hex(b->at + 2) : 0;
    if (low < 0xdc00 || low > 0xdfff)
        return 0xfffd;
    b->at += 6;
    return 0x10000 + ((unit - 0xd800) << 10) + (low - 0xdc00);
}

static void add_code(mr_buffer *out, uint32_t code) {
    static const uint8_t leads[] = {0, 0, 0xc0, 0xe0, 0xf0};
    const size_t size = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    char bytes[4];
    for (size_t i = size; --i > 0; code >>= 6)
        bytes[i] = (char)(0x80 | (code & 0x3f));
    bytes[0] = (char)(leads[size] | code);
    mr_buffer_append(out, (mr_text){bytes, size});
}

/* Appends the string that starts here, and a zero byte. */
static bool take_string(builder *b, mr_buffer *out) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    for (b->at++;;) {
        const char *start = b->at;
        while (*b->at != '"' && *b->at != '\\' && b->at - start < LONGEST_RUN)
            b->at++;
        mr_buffer_append(out, (mr_text){start, (size_t)(b->at - start)});
        if (!mr_work_step(2 + (size_t)(b->at - start) / BYTES_PER_STEP))
            return false;
        if (b->at - start == LONGEST_RUN)
            continue;
        if (*b->at++ == '"')
            break;
        const char *letter = strchr(letters, *b->at++);
        add_code(out, letter ? (uint32_t)meanings[letter - letters] : take_code(b));
    }
    add_code(out, 0);
    return !out->failed;
}

static json_object *take_number(builder *b) {
    const char *start = b->at;
    while (b->at < b->end && strchr("+-.0123456789Ee", *b->at))
        b->at++;
    mr_buffer_append(&b->spelt, (mr_text){start, (size_t)(b->at - start)});
    add_code(&b->spelt, 0);
    if (b->spelt.failed)
        return NULL;
    const char *number = b->spelt.data;
    errno = 0;
    const uint64_t whole = *number == '-' ? (uint64_t)strtoll(number, NULL, 10) : strtoull(number, NULL, 10);
    if (errno == ERANGE || strpbrk(number, ".Ee"))
        return json_object_new_double_s(strtod(number, NULL), number);
    return whole > INT64_MAX && *number != '-' ? json_object_new_uint64(whole)
                                               : json_object_new_int64((int64_t)whole);
}

static bool take_value(builder *b, json_object **value);

/* After the opening bracket. */
static bool take_members(builder *b, json_object *whole, char closer) {
    mr_buffer key = {0};
    bool taken = true;
    while (taken && skip_separators(b) != closer) {
        json_object *member = NULL;
        key.length = 0;
        taken = (closer == ']' || take_string(b, &key)) && take_value(b, &member) &&
                (closer == ']' ? json_object_array_add(whole, member)
                               : json_object_object_add(whole, key.data, member)) == 0;
        if (!taken)
            json_object_put(member);
    }
    b->at++;
    mr_buffer_free(&key);
    return taken;
}

/* The caller releases `*value`, after a failure too. */
static bool take_value(builder *b, json_object **value) {
    const char first = skip_separators(b);
    b->spelt.length = 0;
    if (!mr_work_step(VALUE_STEPS))
        return false;
    switch (first) {
    case '{':
    case '[':
        b->at++;
        *value = first == '{' ? json_object_new_object() : json_object_new_array_ext(1);
        return *value && take_members(b, *value, first == '{' ? '}' : ']');
    case '"':
        return take_string(b, &b->spelt) &&
               (*value = json_object_new_string_len(b->spelt.data, (int)b->spelt.length - 1));
    case 't':
    case 'f':
        b->at += strlen(first == 't' ? "true" : "false");
        return (*value = json_object_new_boolean(first == 't'));
    case 'n':
        b->at += strlen("null");
        return true;
    default:
        return (*value = take_number(b));
    }
}

bool mr_tree_build(mr_text text, json_object **value) {
    builder b = {.at = text.data, .end = text.data + text.length};
    *value = NULL;
    const bool built = take_value(&b, value);
    mr_buffer_free(&b.spelt);
    if (!built) {
        json_object_put(*value);
        *value = NULL;
    }
    return built;
}
