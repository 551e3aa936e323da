/* Text as counted bytes: views, growing buffers and UTF-8. */
#ifndef MR_BASE_TEXT_H
#define MR_BASE_TEXT_H

#include "base/error.h"

#include <string.h>

/* Borrowed bytes, which may hold zeros. All zeros is the empty text. */
typedef struct mr_text {
    const char *data;
    size_t length;
} mr_text;

/* NULL is the empty text. */
static inline mr_text mr_text_of(const char *string) {
    return (mr_text){string, string ? strlen(string) : 0};
}

static inline mr_text mr_text_skip(mr_text text, size_t bytes) {
    return (mr_text){text.data + bytes, text.length - bytes};
}

static inline bool mr_text_starts(mr_text text, mr_text prefix) {
    return text.length >= prefix.length &&
           (!prefix.length || (text.data && !memcmp(text.data, prefix.data, prefix.length)));
}

static inline bool mr_text_equal(mr_text a, mr_text b) {
    return a.length == b.length && mr_text_starts(a, b);
}

static inline bool mr_text_is(mr_text text, const char *string) {
    return mr_text_equal(text, mr_text_of(string));
}

/* Where `part`, which is not empty, first occurs in `text`, or NULL. */
const char *mr_text_find(mr_text text, const char *part);
/* Orders structures that start with an mr_text by its bytes, for qsort and bsearch. */
int mr_text_compare(const void *left, const void *right);

/* Start from all zeros. When RAM runs out it sets `failed` and ignores later appends, so that a writer
 * checks once, at the end. */
typedef struct mr_buffer {
    char *data;
    size_t length, capacity;
    bool failed;
} mr_buffer;

void mr_buffer_append(mr_buffer *buffer, mr_text text);
void mr_buffer_add(mr_buffer *buffer, const char *string);
void mr_buffer_free(mr_buffer *buffer);

static inline mr_text mr_buffer_text(const mr_buffer *buffer) {
    return (mr_text){buffer->data ? buffer->data : "", buffer->length};
}

#define MR_UTF8_REPLACEMENT "\xef\xbf\xbd"
enum { MR_UTF8_INVALID = -1, MR_UTF8_CUT_SHORT = -2 };

/* Reads the first character of `text`, which is not empty, and returns how many bytes it took. `*code` is
 * negative if those bytes, one to three, are no character: MR_UTF8_CUT_SHORT if more text could make them
 * one.
 */
size_t mr_utf8_next(mr_text text, int32_t *code);

#endif
