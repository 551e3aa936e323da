/* JSON text, for the whole program: parse.c reads it, write.c writes it, and lenient.c reads files that
 * people edit. Trees are json-c's, and keep the order of an object's members.
 *
 * Reading and writing report their time and RAM to base/work.h. Cancelled work reads no value, and makes a
 * buffer fail. */
#ifndef MR_JSON_JSON_H
#define MR_JSON_JSON_H

#include "base/text.h"

#include <json-c/json_object.h>

/* ---- Trees ---- */

/* The length of an array; 0 for any other value. */
static inline size_t mr_json_count(json_object *list) {
    return json_object_is_type(list, json_type_array) ? json_object_array_length(list) : 0;
}

/* The text of a string; its data is NULL for any other value. */
static inline mr_text mr_json_text(json_object *value) {
    if (!json_object_is_type(value, json_type_string))
        return (mr_text){0};
    return (mr_text){json_object_get_string(value), (size_t)json_object_get_string_len(value)};
}

/* ---- Reading ---- */

/* Parses one value that fills `text`, strictly by RFC 8259; `name` says what it is in a message. More than
 * 128 levels or 2^20 values are refused. The caller releases `*value` with json_object_put.
 *
 * Half of a surrogate pair becomes U+FFFD, and an integer beyond 64 bits a double. A double keeps its
 * spelling as its user data. A member's name ends at U+0000. */
moraine_status mr_json_parse(mr_text text, const char *name, json_object **value, moraine_error *error);
/* The same, and refuses more than `max_objects` objects. */
moraine_status mr_json_parse_within(mr_text text, const char *name, size_t max_objects, json_object **value,
                                    moraine_error *error);
/* For files that people edit, which may have comments and trailing commas. A mistake is MORAINE_ERROR_FORMAT,
 * with a message that starts "NAME, line N: ". */
moraine_status mr_json_parse_lenient(mr_text text, const char *name, json_object **value,
                                     moraine_error *error);

/* JSON Schema's types, as bits. A number is an integer or a fraction, by its spelling. */
enum {
    MR_JSON_NULL = 1,
    MR_JSON_BOOLEAN = 2,
    MR_JSON_INTEGER = 4,
    MR_JSON_FRACTION = 8,
    MR_JSON_STRING = 16,
    MR_JSON_ARRAY = 32,
    MR_JSON_OBJECT = 64,
    MR_JSON_NUMBER = MR_JSON_INTEGER | MR_JSON_FRACTION,
    MR_JSON_ANY = 127,
};

typedef struct mr_json_scan {
    unsigned type;  /* of the one value that fills the text, or 0 if there is none */
    size_t stopped; /* the offset of the first byte that was not accepted */
    size_t values, objects, arrays;
    bool too_deep;
} mr_json_scan;

/* Runs the strict parser without building a tree. It allocates nothing. */
mr_json_scan mr_json_validate(mr_text text, unsigned max_depth);

/* ---- Writing trees and strings ---- */

/* Appends what Python's json.dumps(value, ensure_ascii=False) gives, which is the form that the model was
 * trained on. But 1e400 stays as it is, since Python's Infinity is not JSON. */
void mr_json_write(mr_buffer *out, json_object *value);
/* One string in that form, with U+FFFD for bytes that are not UTF-8. Python leaves U+007F to U+009F as they
 * are, but they can control a terminal. */
void mr_json_write_string(mr_buffer *out, mr_text text, bool escape_all_controls);
/* The same without the quotes. */
void mr_json_escape(mr_buffer *out, mr_text text, bool escape_all_controls);

/* ---- Writing from a pattern ----
 *
 *     MR_PUT(out, "{'id':?,'tokens':?}", id, count);
 *
 * An apostrophe becomes a quotation mark, and each question mark the next argument, written as its C type
 * says. A leading comma, or comma and space, is left out after an opening bracket, so that every item of a
 * list can start with one. There may be up to eight arguments. In C a comparison is an int: cast it to get
 * true or false. */
#define MR_PUT(out, pattern, ...)                                                                            \
    do {                                                                                                     \
        const mr_json_arg mr_args[] = {MR_JSON_ARGS(__VA_ARGS__)};                                           \
        mr_put_args(out, pattern, mr_args, sizeof mr_args / sizeof *mr_args);                                \
    } while (0)

typedef struct mr_json_arg {
    enum { MR_AS_BOOL, MR_AS_SIGNED, MR_AS_UNSIGNED, MR_AS_REAL, MR_AS_TEXT, MR_AS_TREE } kind;
    union {
        int64_t integer;
        uint64_t natural;
        double real;       /* seven digits; null unless finite */
        mr_text text;      /* null if its data is NULL; all control characters are escaped */
        json_object *tree; /* null if NULL */
    };
} mr_json_arg;

void mr_put_args(mr_buffer *out, const char *pattern, const mr_json_arg *args, size_t count);

/* A pattern without arguments. */
static inline void mr_put(mr_buffer *out, const char *pattern) {
    mr_put_args(out, pattern, NULL, 0);
}

/* ---- From C types to arguments, for MR_PUT ---- */

static inline mr_json_arg mr_json_arg_bool(bool flag) {
    return (mr_json_arg){MR_AS_BOOL, .integer = flag};
}

static inline mr_json_arg mr_json_arg_signed(int64_t integer) {
    return (mr_json_arg){MR_AS_SIGNED, .integer = integer};
}

static inline mr_json_arg mr_json_arg_unsigned(uint64_t natural) {
    return (mr_json_arg){MR_AS_UNSIGNED, .natural = natural};
}

static inline mr_json_arg mr_json_arg_real(double real) {
    return (mr_json_arg){MR_AS_REAL, .real = real};
}

static inline mr_json_arg mr_json_arg_text(mr_text text) {
    return (mr_json_arg){MR_AS_TEXT, .text = text};
}

static inline mr_json_arg mr_json_arg_string(const char *string) {
    return mr_json_arg_text(mr_text_of(string));
}

static inline mr_json_arg mr_json_arg_tree(json_object *tree) {
    return (mr_json_arg){MR_AS_TREE, .tree = tree};
}

/* clang-format off */
#define MR_JSON_ARG(x) _Generic((x), bool: mr_json_arg_bool, uint64_t: mr_json_arg_unsigned,                 \
                                float: mr_json_arg_real, double: mr_json_arg_real,                           \
                                char *: mr_json_arg_string, const char *: mr_json_arg_string,                \
                                mr_text: mr_json_arg_text, json_object *: mr_json_arg_tree,                  \
                                default: mr_json_arg_signed)(x)
/* clang-format on */
#define MR_JSON_ARGS_1(x) MR_JSON_ARG(x)
#define MR_JSON_ARGS_2(x, ...) MR_JSON_ARG(x), MR_JSON_ARGS_1(__VA_ARGS__)
#define MR_JSON_ARGS_3(x, ...) MR_JSON_ARG(x), MR_JSON_ARGS_2(__VA_ARGS__)
#define MR_JSON_ARGS_4(x, ...) MR_JSON_ARG(x), MR_JSON_ARGS_3(__VA_ARGS__)
#define MR_JSON_ARGS_5(x, ...) MR_JSON_ARG(x), MR_JSON_ARGS_4(__VA_ARGS__)
#define MR_JSON_ARGS_6(x, ...) MR_JSON_ARG(x), MR_JSON_ARGS_5(__VA_ARGS__)
#define MR_JSON_ARGS_7(x, ...) MR_JSON_ARG(x), MR_JSON_ARGS_6(__VA_ARGS__)
#define MR_JSON_ARGS_8(x, ...) MR_JSON_ARG(x), MR_JSON_ARGS_7(__VA_ARGS__)
#define MR_JSON_NINTH(a, b, c, d, e, f, g, h, ninth, ...) ninth
#define MR_JSON_ARGS(...)                                                                                    \
    MR_JSON_NINTH(__VA_ARGS__, MR_JSON_ARGS_8, MR_JSON_ARGS_7, MR_JSON_ARGS_6, MR_JSON_ARGS_5,               \
                  MR_JSON_ARGS_4, MR_JSON_ARGS_3, MR_JSON_ARGS_2, MR_JSON_ARGS_1, none)                      \
    (__VA_ARGS__)

#endif
