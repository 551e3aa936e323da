/* Models by name: the catalog and the models folder that the settings select. */
#ifndef MR_CLI_SESSION_MODELS_H
#define MR_CLI_SESSION_MODELS_H

#include "cli/options/options.h"
#include "hub/models_dir.h"
#include "hub/source.h"

/* Must not move while it is open. */
typedef struct mr_models {
    mr_catalog catalog;
    mr_models_dir dir;
} mr_models;

/* Close it even after a failure. */
moraine_status mr_models_open(mr_models *models, const mr_settings *settings, moraine_error *error);
void mr_models_close(mr_models *models);
typedef moraine_status mr_models_action(mr_models *models, const mr_settings *settings, moraine_error *error);
/* Opens the models for `action`, and closes them. */
moraine_status mr_models_with(mr_models_action *action, const mr_settings *settings, moraine_error *error);
/* The release that MODEL or -hf names. On failure, the message suggests the closest name. */
moraine_status mr_models_find(const mr_models *models, const mr_settings *settings,
                              const mr_release **release, moraine_error *error);
/* The same, but a repository that is new is first checked by its headers, for `command`, and added. */
moraine_status mr_models_find_or_add(mr_models *models, const mr_settings *settings, mr_command_id command,
                                     const mr_release **release, moraine_error *error);
moraine_status mr_models_source(const mr_settings *settings, mr_hub_source *source, moraine_error *error);
/* Downloads what is missing, showing the licence's name and the progress. */
moraine_status mr_models_pull(const mr_models *models, const mr_release *release, const mr_settings *settings,
                              moraine_error *error);

/* Whether `settings->model` names a release in the catalog rather than an existing file. */
bool mr_models_names_release(const mr_settings *settings);
/* Whether MODEL or -hf names something that is not wholly downloaded. */
bool mr_models_names_absent(const mr_settings *settings);
/* If MODEL or -hf names a release rather than a file, points `settings->model` at its first shard, whose path
 * is stored in `path`. `run` and `serve` download a missing one if the user agrees, as -hf does. */
moraine_status mr_models_resolve(mr_settings *settings, mr_command_id command, mr_path *path,
                                 moraine_error *error);

#endif
