/* Where the config, models and state are stored: under $MORAINE_HOME, or else in the system's standard
 * folders. */
#ifndef MR_CLI_OPTIONS_PATHS_H
#define MR_CLI_OPTIONS_PATHS_H

#include "base/path.h"

typedef enum mr_user_path_id { MR_USER_STATE, MR_USER_MODELS, MR_USER_CONFIG, MR_USER_PATHS } mr_user_path_id;

/* The path need not exist. NULL if the environment defines no home. */
const char *mr_user_path(mr_user_path_id id);
/* Expands a leading ~/, for a path that no shell has expanded. */
mr_path mr_expand_home(const char *path);

#endif
