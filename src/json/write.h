/* Writing JSON from a pattern:
 *
 *     MR_PUT(out, "{'id':?,'tokens':?}", id, count);
 *
 * An apostrophe becomes a quotation mark, and each question mark the next value, written as its C type says.
 * A comma that would follow an opening bracket is left out, so that every item of a list can start with one.
 */
#ifndef MR_JSON_WRITE_H
#define MR_JSON_WRITE_H

#include "json/json.h"

typedef struct mr_json_arg {
    enum { MR_AS_FLAG, MR_AS_WHOLE, MR_AS_REAL, MR_AS_TEXT, MR_AS_TREE } kind;
    union {
        int64_t whole;
        double real;       /* null unless finite */
        mr_text text;      /* null if its data is NULL; always written as valid UTF-8 */
        json_object *tree; /* null if NULL */
    };
} mr_json_arg;

void mr_put_values(mr_buffer *out, const char *pattern, const mr_json_arg *values, size_t count);

/* A pattern without values. */
static inline void mr_put(mr_buffer *out, const char *pattern) {
    mr_put_values(out, pattern, NULL, 0);
}

/* Takes up to eight values. In C a comparison is an int: cast it to get true or false. */
#define MR_PUT(out, pattern, ...)                                                                            \
    do {                                                                                                     \
        const mr_json_arg mr_values[] = {MR_VALUES(__VA_ARGS__)};                                            \
        mr_put_values(out, pattern, mr_values, sizeof mr_values / sizeof *mr_values);                        \
    } while (0)

/* ---- How values find their kind ---- */

static inline mr_json_arg mr_value_flag(bool flag) {
    return (mr_json_arg){MR_AS_FLAG, .whole = flag};
}

static inline mr_json_arg mr_value_whole(int64_t whole) {
    return (mr_json_arg){MR_AS_WHOLE, .whole = whole};
}

static inline mr_json_arg mr_value_real(double real) {
    return (mr_json_arg){MR_AS_REAL, .real = real};
}

static inline mr_json_arg mr_value_text(mr_text text) {
    return (mr_json_arg){MR_AS_TEXT, .text = text};
}

static inline mr_json_arg mr_value_string(const char *string) {
    return mr_value_text(mr_text_of(string));
}

static inline mr_json_arg mr_value_tree(json_object *tree) {
    return (mr_json_arg){MR_AS_TREE, .tree = tree};
}

/* clang-format off */
#define MR_VALUE(x) _Generic((x), bool: mr_value_flag, float: mr_value_real, double: mr_value_real,          \
                             mr_text: mr_value_text, char *: mr_value_string, const char *: mr_value_string, \
                             json_object *: mr_value_tree, default: mr_value_whole)(x)
/* clang-format on */
#define MR_VALUES_1(x) MR_VALUE(x)
#define MR_VALUES_2(x, ...) MR_VALUE(x), MR_VALUES_1(__VA_ARGS__)
#define MR_VALUES_3(x, ...) MR_VALUE(x), MR_VALUES_2(__VA_ARGS__)
#define MR_VALUES_4(x, ...) MR_VALUE(x), MR_VALUES_3(__VA_ARGS__)
#define MR_VALUES_5(x, ...) MR_VALUE(x), MR_VALUES_4(__VA_ARGS__)
#define MR_VALUES_6(x, ...) MR_VALUE(x), MR_VALUES_5(__VA_ARGS__)
#define MR_VALUES_7(x, ...) MR_VALUE(x), MR_VALUES_6(__VA_ARGS__)
#define MR_VALUES_8(x, ...) MR_VALUE(x), MR_VALUES_7(__VA_ARGS__)
#define MR_NINTH(a, b, c, d, e, f, g, h, ninth, ...) ninth
#define MR_VALUES(...)                                                                                       \
    MR_NINTH(__VA_ARGS__, MR_VALUES_8, MR_VALUES_7, MR_VALUES_6, MR_VALUES_5, MR_VALUES_4, MR_VALUES_3,      \
             MR_VALUES_2, MR_VALUES_1, none)                                                                 \
    (__VA_ARGS__)

#endif
