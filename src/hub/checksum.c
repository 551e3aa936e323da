#include "hub/checksum.h"

#include "base/numbers.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define STEP_BYTES (8 * MR_MIB)

static moraine_status start(mr_checksum *checksum, moraine_error *error) {
    checksum->buffer = malloc(STEP_BYTES);
    checksum->context = EVP_MD_CTX_new();
    if (checksum->buffer && checksum->context && EVP_DigestInit_ex(checksum->context, EVP_sha256(), NULL))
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
    ssize_t got =
        pread(descriptor, checksum->buffer, MR_MIN(STEP_BYTES, end - checksum->done), (off_t)checksum->done);
    if (got < 0 && errno == EINTR)
        return MORAINE_OK;
    if (got <= 0)
        return mr_fail(error, MORAINE_ERROR_IO, "cannot read %s: %s", path,
                       got ? strerror(errno) : "the file has shrunk");
    if (!EVP_DigestUpdate(checksum->context, checksum->buffer, (size_t)got))
        return mr_fail(error, MORAINE_ERROR_IO, "cannot compute the SHA-256 of %s", path);
    checksum->done += (uint64_t)got;
    return MORAINE_OK;
}

bool mr_checksum_matches(mr_checksum *checksum, const char *sha256) {
    uint8_t bytes[EVP_MAX_MD_SIZE];
    unsigned count = 0;
    char digits[2 * EVP_MAX_MD_SIZE + 1] = "";
    if (!checksum->context || !EVP_DigestFinal_ex(checksum->context, bytes, &count))
        return false;
    for (unsigned i = 0; i < count; i++)
        snprintf(digits + 2 * i, 3, "%02x", bytes[i]);
    return !strcmp(digits, sha256);
}

void mr_checksum_free(mr_checksum *checksum) {
    EVP_MD_CTX_free(checksum->context);
    free(checksum->buffer);
    *checksum = (mr_checksum){0};
}
