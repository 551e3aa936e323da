/* Downloads one file from the Hub over parallel range requests, with retries and resumption. */
#ifndef MR_HUB_DOWNLOAD_H
#define MR_HUB_DOWNLOAD_H

#include "hub/partial.h"

enum { MR_MAX_HUB_CONNECTIONS = 32 };

typedef struct mr_hub_source {
    char endpoint[1024];      /* without a final slash */
    char token[1024];         /* may be empty */
    const char *certificates; /* a CA bundle; NULL for the system's */
    uint32_t connections;     /* from 1 to MR_MAX_HUB_CONNECTIONS */
    uint32_t retries;         /* maximum consecutive retries without a new byte */
} mr_hub_source;

/* Reads HF_ENDPOINT, HF_TOKEN and SSL_CERT_FILE, and sets the defaults. libcurl reads the proxy variables. */
moraine_status mr_hub_source_from_environment(mr_hub_source *source, moraine_error *error);

/* Completes `partial`, verifies its hash and renames it. A failure keeps the bytes received, unless the hash
 * is wrong. Progress is in bytes of this file. */
moraine_status mr_download(const mr_hub_source *source, mr_partial *partial, const moraine_options *callbacks,
                           moraine_error *error);

#endif
