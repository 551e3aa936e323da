/* The file in which the engine keeps what it learnt about drafts for a model and a machine. */
#ifndef MR_ENGINE_ODDS_FILE_H
#define MR_ENGINE_ODDS_FILE_H

#include "engine/odds.h"

/* A missing file is no failure. Then, and after a failure, `odds` is as it was. */
moraine_status mr_odds_load(const char *path, mr_odds *odds, moraine_error *error);
/* Replaces the file in one step, and creates its folders. Refuses to replace one of a later version. */
moraine_status mr_odds_save(const char *path, const mr_odds *odds, moraine_error *error);

#endif
