/* Downloads one file from the Hub over parallel range requests, with retries and resumption. */
#ifndef MR_HUB_DOWNLOAD_H
#define MR_HUB_DOWNLOAD_H

#include "hub/partial.h"
#include "hub/source.h"

/* Completes `partial`, verifies its hash and renames it. A failure keeps the bytes received, unless the hash
 * is wrong. Progress is in bytes of this file. */
moraine_status mr_download(const mr_hub_source *source, mr_partial *partial, const moraine_options *callbacks,
                           moraine_error *error);

#endif
