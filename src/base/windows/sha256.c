/* SHA-256 on Windows, from CNG (bcrypt). */
#include "base/sha256.h"

#include "base/numbers.h"
#include "base/windows/win32.h"

#include <bcrypt.h>
#include <pthread.h>

static BCRYPT_ALG_HANDLE algorithm;

static void open_algorithm(void) {
    BCryptOpenAlgorithmProvider(&algorithm, BCRYPT_SHA256_ALGORITHM, NULL, 0);
}

mr_sha256 *mr_sha256_new(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_algorithm);
    BCRYPT_HASH_HANDLE hash;
    return algorithm && BCRYPT_SUCCESS(BCryptCreateHash(algorithm, &hash, NULL, 0, NULL, 0, 0)) ? hash : NULL;
}

void mr_sha256_free(mr_sha256 *hash) {
    if (hash)
        BCryptDestroyHash(hash);
}

bool mr_sha256_add(mr_sha256 *hash, const void *bytes, size_t count) {
    for (size_t done = 0; done < count; done += MR_GIB)
        if (!BCRYPT_SUCCESS(
                BCryptHashData(hash, (UCHAR *)bytes + done, (ULONG)MR_MIN(count - done, MR_GIB), 0)))
            return false;
    return true;
}

bool mr_sha256_finish(mr_sha256 *hash, uint8_t digest[static MR_SHA256_BYTES]) {
    return BCRYPT_SUCCESS(BCryptFinishHash(hash, digest, MR_SHA256_BYTES, 0));
}
