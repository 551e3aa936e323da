/* SHA-256, from the system's own cryptography. It is the library mr_sha256. */
#ifndef MR_BASE_SHA256_H
#define MR_BASE_SHA256_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MR_SHA256_BYTES = 32 };

typedef struct mr_sha256 mr_sha256;

/* NULL on failure. */
mr_sha256 *mr_sha256_new(void);
/* Also takes NULL. */
void mr_sha256_free(mr_sha256 *hash);
bool mr_sha256_add(mr_sha256 *hash, const void *bytes, size_t count);
/* Nothing can be added afterwards. */
bool mr_sha256_finish(mr_sha256 *hash, uint8_t digest[static MR_SHA256_BYTES]);

static inline bool mr_sha256_of(const void *bytes, size_t count, uint8_t digest[static MR_SHA256_BYTES]) {
    mr_sha256 *hash = mr_sha256_new();
    bool done = hash && mr_sha256_add(hash, bytes, count) && mr_sha256_finish(hash, digest);
    mr_sha256_free(hash);
    return done;
}

#endif
