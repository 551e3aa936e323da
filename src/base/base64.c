/* Base64 encoding and decoding. */
#include "base/base64.h"

#include "base/numbers.h"
#include "base/work.h"

void mr_base64_encode(mr_text bytes, mr_buffer *out) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    for (size_t at = 0; at < bytes.length; at += 3) {
        size_t count = MR_MIN(bytes.length - at, 3);
        uint32_t bits = 0;
        for (size_t i = 0; i < count; i++)
            bits |= (uint32_t)(uint8_t)bytes.data[at + i] << (16 - 8 * i);
        char group[] = "====";
        for (size_t i = 0; i <= count; i++)
            group[i] = digits[bits >> (18 - 6 * i) & 63];
        mr_buffer_append(out, (mr_text){group, 4});
    }
}

/* Negative if it is no digit. */
static int value_of(char c) {
    if (c >= 'A' && c <= 'Z')
        return c - 'A';
    if (c >= 'a' && c <= 'z')
        return c - 'a' + 26;
    if (c >= '0' && c <= '9')
        return c - '0' + 52;
    return c == '+' ? 62 : c == '/' ? 63 : -1;
}

bool mr_base64_decode(mr_text coded, mr_buffer *out) {
    const size_t before = out->length;
    size_t digits = 0, pads = 0, filled = 0;
    uint32_t bits = 0;
    char block[1024];
    bool valid = true;
    for (size_t at = 0; at < coded.length && valid; at++) {
        const char c = coded.data[at];
        const int value = value_of(c);
        if (value < 0) {
            pads += c == '=';
            valid = c == '=' || c == ' ' || (c >= '\t' && c <= '\r');
            continue;
        }
        valid = !pads;
        bits = bits << 6 | (uint32_t)value;
        if (digits++ % 4) /* each digit but a group's first completes a byte */
            block[filled++] = (char)(bits >> 2 * (-digits % 4));
        if (filled == sizeof block) {
            mr_buffer_append(out, (mr_text){block, filled});
            filled = 0;
            valid &= mr_work_step(sizeof block / 2);
        }
    }
    mr_buffer_append(out, (mr_text){block, filled});
    if (valid && digits % 4 != 1 && (!pads || pads == -digits % 4))
        return true;
    out->length = before;
    return false;
}
