/* The file in which the engine keeps what it learnt about drafts for a model and a machine. */
#ifndef MR_SPECULATIVE_TUNER_FILE_H
#define MR_SPECULATIVE_TUNER_FILE_H

#include "speculative/tuner.h"

/* A missing file is no failure. Then, and after a failure, `odds` is as it was. */
moraine_status mr_spec_stats_load(const char *path, mr_spec_stats *odds, moraine_error *error);
/* Replaces the file in one step, and creates its folders. Refuses to replace one of a later version. */
moraine_status mr_spec_stats_save(const char *path, const mr_spec_stats *odds, moraine_error *error);

#endif
