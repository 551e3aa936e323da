/* Where downloads come from: the Hugging Face Hub or a mirror, and how to reach it. */
#ifndef MR_HUB_SOURCE_H
#define MR_HUB_SOURCE_H

#include "base/error.h"

enum { MR_MAX_HUB_CONNECTIONS = 32 };

typedef struct mr_hub_source {
    char endpoint[1024];      /* without a final slash */
    char token[2048];         /* may be empty */
    const char *certificates; /* a CA bundle; NULL for libcurl's own */
    uint32_t connections;     /* from 1 to MR_MAX_HUB_CONNECTIONS */
    uint32_t retries;         /* maximum consecutive retries without a new byte */
} mr_hub_source;

/* Reads the endpoint, the token unless `token` gives it, and SSL_CERT_FILE, and sets the defaults. libcurl
 * reads the proxy variables. */
moraine_status mr_hub_source_from_environment(mr_hub_source *source, const char *token, moraine_error *error);

#endif
