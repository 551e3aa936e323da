/* Where the program keeps things: all under $MORAINE_HOME, or else in the system's usual folders. */
#ifndef MR_CLI_OPTIONS_PATHS_H
#define MR_CLI_OPTIONS_PATHS_H

#include "base/path.h"

typedef enum mr_user_path_id { MR_USER_STATE, MR_USER_MODELS, MR_USER_CONFIG, MR_USER_PATHS } mr_user_path_id;

/* Two folders and a file, which need not exist. NULL if the environment names no place. */
const char *mr_user_path(mr_user_path_id id);
/* With the home folder in place of a first ~/, for a path that no shell has seen. */
mr_path mr_expand_home(const char *path);

#endif
