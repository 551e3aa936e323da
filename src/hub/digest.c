#include "hub/digest.h"

#include "base/numbers.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define STEP_BYTES (8 * MR_MIB)

static moraine_status start(mr_digest *digest, moraine_error *error) {
    digest->buffer = malloc(STEP_BYTES);
    digest->context = EVP_MD_CTX_new();
    if (digest->buffer && digest->context && EVP_DigestInit_ex(digest->context, EVP_sha256(), NULL))
        return MORAINE_OK;
    mr_digest_free(digest);
    return mr_fail_memory(error, "computing SHA-256");
}

moraine_status mr_digest_advance(mr_digest *digest, int descriptor, const char *path, uint64_t end,
                                 moraine_error *error) {
    if (!digest->context)
        MR_TRY(start(digest, error));
    if (digest->done >= end)
        return MORAINE_OK;
    ssize_t got =
        pread(descriptor, digest->buffer, MR_MIN(STEP_BYTES, end - digest->done), (off_t)digest->done);
    if (got < 0 && errno == EINTR)
        return MORAINE_OK;
    if (got <= 0)
        return mr_fail(error, MORAINE_ERROR_IO, "cannot read %s: %s", path,
                       got ? strerror(errno) : "the file has shrunk");
    if (!EVP_DigestUpdate(digest->context, digest->buffer, (size_t)got))
        return mr_fail(error, MORAINE_ERROR_IO, "cannot compute the SHA-256 of %s", path);
    digest->done += (uint64_t)got;
    return MORAINE_OK;
}

bool mr_digest_matches(mr_digest *digest, const char *sha256) {
    uint8_t bytes[EVP_MAX_MD_SIZE];
    unsigned count = 0;
    char digits[2 * EVP_MAX_MD_SIZE + 1] = "";
    if (!digest->context || !EVP_DigestFinal_ex(digest->context, bytes, &count))
        return false;
    for (unsigned i = 0; i < count; i++)
        snprintf(digits + 2 * i, 3, "%02x", bytes[i]);
    return !strcmp(digits, sha256);
}

void mr_digest_free(mr_digest *digest) {
    EVP_MD_CTX_free(digest->context);
    free(digest->buffer);
    *digest = (mr_digest){0};
}
