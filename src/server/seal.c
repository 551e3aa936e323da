#include "server/seal.h"

#include "base/numbers.h"

#include <openssl/evp.h>

#define VERSION "moraine1."

enum { PLAIN = 768, CODED = PLAIN / 3 * 4 }; /* bytes at a time */

void mr_seal_put(mr_buffer *out, mr_text reasoning) {
    mr_buffer_add(out, "\"" VERSION);
    for (size_t at = 0; at < reasoning.length; at += PLAIN) {
        unsigned char coded[CODED + 1];
        EVP_EncodeBlock(coded, (const unsigned char *)reasoning.data + at,
                        (int)MR_MIN(reasoning.length - at, PLAIN));
        mr_buffer_add(out, (const char *)coded);
    }
    mr_buffer_add(out, "\"");
}

bool mr_seal_open(mr_text sealed, mr_buffer *reasoning) {
    if (!mr_text_starts(sealed, mr_text_of(VERSION)))
        return false;
    sealed = mr_text_skip(sealed, strlen(VERSION));
    size_t before = reasoning->length;
    for (size_t at = 0; at < sealed.length; at += CODED) {
        unsigned char plain[PLAIN];
        size_t size = MR_MIN(sealed.length - at, CODED);
        const char *coded = sealed.data + at;
        int length = size % 4 ? -1 : EVP_DecodeBlock(plain, (const unsigned char *)coded, (int)size);
        if (length < 3) {
            reasoning->length = before;
            return false;
        }
        length -= (coded[size - 1] == '=') + (coded[size - 2] == '=');
        mr_buffer_append(reasoning, (mr_text){(const char *)plain, (size_t)length});
    }
    return true;
}
