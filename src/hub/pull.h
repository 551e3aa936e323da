/* Downloads a release into the models folder, reusing local copies of its files. */
#ifndef MR_HUB_PULL_H
#define MR_HUB_PULL_H

#include "hub/download.h"
#include "hub/models_dir.h"

/* Waits for any other pull into the same folder. With `verify`, hashes the existing files again. Progress is
 * in bytes: "Checking" for one file, "Downloading" for all that are missing. */
moraine_status mr_pull(const mr_models_dir *dir, const mr_release *release, const mr_hub_source *source,
                       bool verify, const moraine_options *callbacks, moraine_error *error);
/* Removes what pulls have put into the release's folder, and the folder if that empties it. Fails during a
 * pull. */
moraine_status mr_pull_remove(const mr_models_dir *dir, const mr_release *release, moraine_error *error);

#endif
