/* The SHA-256 of a file, computed a part at a time from what the file holds. */
#ifndef MR_HUB_DIGEST_H
#define MR_HUB_DIGEST_H

#include "base/error.h"

#include <openssl/evp.h>

/* Start from all zeros. */
typedef struct mr_digest {
    EVP_MD_CTX *context;
    uint8_t *buffer;
    uint64_t done; /* bytes from the file's start */
} mr_digest;

/* Reads on toward offset `end`, but only for a moment. `path` is for messages. */
moraine_status mr_digest_advance(mr_digest *digest, int descriptor, const char *path, uint64_t end,
                                 moraine_error *error);
/* Ends the computation. */
bool mr_digest_matches(mr_digest *digest, const char *sha256);
void mr_digest_free(mr_digest *digest);

#endif
