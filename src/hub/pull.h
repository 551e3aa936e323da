/* Bringing a release into the depot, from copies on this machine where there are any. */
#ifndef MR_HUB_PULL_H
#define MR_HUB_PULL_H

#include "hub/download.h"
#include "hub/models_dir.h"

/* Waits for any other pull into the same depot. With `verify`, hashes again the files that are there.
 * Progress is reported in bytes: "Checking" for one file, "Downloading" for all that are missing. */
moraine_status mr_pull(const mr_models_dir *depot, const mr_release *release, const mr_hub_source *source,
                       bool verify, const moraine_options *callbacks, moraine_error *error);

#endif
