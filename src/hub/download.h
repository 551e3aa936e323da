/* Fetching one file from a hub, over several connections, and through whatever interrupts that. */
#ifndef MR_HUB_DOWNLOAD_H
#define MR_HUB_DOWNLOAD_H

#include "hub/partial.h"

enum { MR_MAX_HUB_CONNECTIONS = 32 };

typedef struct mr_hub_source {
    char endpoint[1024];      /* without a final slash */
    char token[1024];         /* may be empty */
    const char *certificates; /* a file of authorities to trust; NULL for the system's */
    uint32_t connections;     /* from 1 to MR_MAX_HUB_CONNECTIONS */
    uint32_t retries;         /* in a row that bring no byte */
} mr_hub_source;

/* Reads HF_ENDPOINT, HF_TOKEN and SSL_CERT_FILE, and sets the defaults. libcurl reads the proxy variables. */
moraine_status mr_hub_source_from_environment(mr_hub_source *source, moraine_error *error);

/* Completes `partial`, hashes it and gives it its name. A failure keeps what has come, unless it is the wrong
 * file. Progress counts the file's bytes. */
moraine_status mr_download(const mr_hub_source *source, mr_partial *partial, const moraine_options *callbacks,
                           moraine_error *error);

#endif
