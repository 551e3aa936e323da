/* Where the program keeps things: all under $MORAINE_HOME, or else in the system's usual folders. */
#ifndef MR_CLI_PLACES_H
#define MR_CLI_PLACES_H

typedef enum mr_place_id { MR_PLACE_STATE, MR_PLACE_MODELS, MR_PLACE_CONFIG, MR_PLACES } mr_place_id;

/* Two folders and a file, which need not exist. NULL if the environment names no place. */
const char *mr_place(mr_place_id id);

#endif
