/* Incremental SHA-256 of a file. */
#include "hub/checksum.h"

#include "base/numbers.h"
#include "base/os_disk.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define STEP_BYTES (8 * MR_MIB)

static moraine_status start(mr_checksum *checksum, moraine_error *error) {
    checksum->buffer = malloc(STEP_BYTES);
    checksum->context = mr_sha256_new();
    if (checksum->buffer && checksum->context)
        return MORAINE_OK;
    mr_checksum_free(checksum);
    return mr_fail_memory(error, "computing SHA-256");
}

moraine_status mr_checksum_advance(mr_checksum *checksum, int descriptor, const char *path, uint64_t end,
                                   moraine_error *error) {
    if (!checksum->context)
        MR_TRY(start(checksum, error));
    if (checksum->done >= end)
        return MORAINE_OK;
    int64_t got = mr_descriptor_read(descriptor, checksum->done, checksum->buffer,
                                     MR_MIN(STEP_BYTES, end - checksum->done));
    if (got <= 0)
        return mr_fail(error, MORAINE_ERROR_IO, "cannot read %s: %s", path,
                       got ? strerror(errno) : "the file has shrunk");
    if (!mr_sha256_add(checksum->context, checksum->buffer, (size_t)got))
        return mr_fail(error, MORAINE_ERROR_IO, "cannot compute the SHA-256 of %s", path);
    checksum->done += (uint64_t)got;
    return MORAINE_OK;
}

bool mr_checksum_matches(mr_checksum *checksum, const char *sha256) {
    uint8_t bytes[MR_SHA256_BYTES];
    char digits[2 * MR_SHA256_BYTES + 1] = "";
    if (!checksum->context || !mr_sha256_finish(checksum->context, bytes))
        return false;
    for (size_t i = 0; i < sizeof bytes; i++)
        snprintf(digits + 2 * i, 3, "%02x", bytes[i]);
    return !strcmp(digits, sha256);
}

void mr_checksum_free(mr_checksum *checksum) {
    mr_sha256_free(checksum->context);
    free(checksum->buffer);
    *checksum = (mr_checksum){0};
}
