/* Models by name: the catalog and the models folder that the settings select. */
#ifndef MR_CLI_SESSION_MODELS_H
#define MR_CLI_SESSION_MODELS_H

#include "cli/options/json_file.h"
#include "cli/options/options.h"
#include "hub/models_dir.h"

/* Must not move while it is open. */
typedef struct mr_models {
    mr_json_file file;
    mr_catalog catalog;
    mr_models_dir dir;
} mr_models;

/* Close it even after a failure. */
moraine_status mr_models_open(mr_models *models, const mr_settings *settings, moraine_error *error);
void mr_models_close(mr_models *models);
/* On failure, the message suggests the closest name. */
moraine_status mr_models_find(const mr_models *models, const char *name, const mr_release **release,
                              moraine_error *error);
/* Downloads what is missing, showing the licence's name and the progress. */
moraine_status mr_models_pull(const mr_models *models, const mr_release *release, const mr_settings *settings,
                              moraine_error *error);

/* Whether `settings->model` names a release in the catalog rather than an existing file. */
bool mr_models_names_release(const mr_settings *settings);
/* If `settings->model` names a release rather than a file, points it at the release's first shard, whose path
 * is stored in `path`. With `offer`, a missing release is downloaded if the user agrees. */
moraine_status mr_models_resolve(mr_settings *settings, bool offer, mr_path *path, moraine_error *error);

#endif
