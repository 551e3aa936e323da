/* SHA-256 on Linux, from OpenSSL. */
#include "base/sha256.h"

#include <openssl/evp.h>

mr_sha256 *mr_sha256_new(void) {
    EVP_MD_CTX *context = EVP_MD_CTX_new();
    if (context && EVP_DigestInit_ex(context, EVP_sha256(), NULL))
        return (mr_sha256 *)context;
    EVP_MD_CTX_free(context);
    return NULL;
}

void mr_sha256_free(mr_sha256 *hash) {
    EVP_MD_CTX_free((EVP_MD_CTX *)hash);
}

bool mr_sha256_add(mr_sha256 *hash, const void *bytes, size_t count) {
    return EVP_DigestUpdate((EVP_MD_CTX *)hash, bytes, count);
}

bool mr_sha256_finish(mr_sha256 *hash, uint8_t digest[static MR_SHA256_BYTES]) {
    return EVP_DigestFinal_ex((EVP_MD_CTX *)hash, digest, NULL);
}
