/* Text search and order, growing buffers, and UTF-8 decoding. */
#include "base/text.h"

#include <stdlib.h>

int mr_text_compare(const void *left, const void *right) {
    const mr_text *a = left, *b = right;
    size_t shared = a->length < b->length ? a->length : b->length;
    int order = shared ? memcmp(a->data, b->data, shared) : 0;
    return order ? order : (a->length > b->length) - (a->length < b->length);
}

const char *mr_text_find(mr_text text, const char *part) {
    const size_t length = strlen(part);
    for (size_t at = 0; at + length <= text.length; at++)
        if (text.data[at] == *part && !memcmp(text.data + at, part, length))
            return text.data + at;
    return NULL;
}

void mr_buffer_append(mr_buffer *buffer, mr_text text) {
    if (buffer->failed || text.length == 0)
        return;
    if (text.length > buffer->capacity - buffer->length) {
        size_t needed = buffer->length + text.length;
        char *grown = needed <= SIZE_MAX / 2 ? realloc(buffer->data, 2 * needed) : NULL;
        if (!grown) {
            buffer->failed = true;
            return;
        }
        buffer->data = grown;
        buffer->capacity = 2 * needed;
    }
    memcpy(buffer->data + buffer->length, text.data, text.length);
    buffer->length += text.length;
}

void mr_buffer_add(mr_buffer *buffer, const char *string) {
    mr_buffer_append(buffer, mr_text_of(string));
}

void mr_buffer_free(mr_buffer *buffer) {
    free(buffer->data);
    *buffer = (mr_buffer){0};
}

size_t mr_utf8_next(mr_text text, int32_t *code) {
    const uint8_t *bytes = (const uint8_t *)text.data;
    uint8_t lead = bytes[0];
    if (lead < 0xc2 || lead > 0xf4) {
        *code = lead < 0x80 ? lead : MR_UTF8_INVALID;
        return 1;
    }
    size_t size = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    /* The second byte's range rules out overlong forms, surrogates and values beyond U+10FFFF. */
    int low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    int high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    *code = lead & (0x7f >> size);
    for (size_t i = 1; i < size; i++, low = 0x80, high = 0xbf) {
        if (i == text.length || bytes[i] < low || bytes[i] > high) {
            *code = i == text.length ? MR_UTF8_CUT_SHORT : MR_UTF8_INVALID;
            return i;
        }
        *code = *code << 6 | (bytes[i] & 0x3f);
    }
    return size;
}
