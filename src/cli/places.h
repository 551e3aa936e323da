/* Where the program keeps things: all under $MORAINE_HOME, or else in the system's usual folders. */
#ifndef MR_CLI_PLACES_H
#define MR_CLI_PLACES_H

#include "base/path.h"

typedef enum mr_place_id { MR_PLACE_STATE, MR_PLACE_MODELS, MR_PLACE_CONFIG, MR_PLACES } mr_place_id;

/* Two folders and a file, which need not exist. NULL if the environment names no place. */
const char *mr_place(mr_place_id id);
/* With the home folder in place of a first ~/, for a path that no shell has seen. */
mr_path mr_place_expand(const char *path);

#endif
