/* A file's SHA-256, computed incrementally from the bytes on disk. */
#ifndef MR_HUB_CHECKSUM_H
#define MR_HUB_CHECKSUM_H

#include "base/error.h"
#include "base/sha256.h"

/* Start from all zeros. */
typedef struct mr_checksum {
    mr_sha256 *context;
    uint8_t *buffer;
    uint64_t done; /* bytes from the file's start */
} mr_checksum;

/* Hashes at most a few MiB more, up to offset `end`. `path` is for messages. */
moraine_status mr_checksum_advance(mr_checksum *checksum, int descriptor, const char *path, uint64_t end,
                                   moraine_error *error);
/* Ends the computation. */
bool mr_checksum_matches(mr_checksum *checksum, const char *sha256);
void mr_checksum_free(mr_checksum *checksum);

#endif
