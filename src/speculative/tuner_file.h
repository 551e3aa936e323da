/* The file that keeps speculative decoding's statistics for a model and a machine between runs. */
#ifndef MR_SPECULATIVE_TUNER_FILE_H
#define MR_SPECULATIVE_TUNER_FILE_H

#include "speculative/tuner.h"

/* A missing file is no failure. Then, and after a failure, `stats` is as it was. */
moraine_status mr_spec_stats_load(const char *path, mr_spec_stats *stats, moraine_error *error);
/* Replaces the file in one step, and creates its folders. Refuses to replace one of a later version. */
moraine_status mr_spec_stats_save(const char *path, const mr_spec_stats *stats, moraine_error *error);

#endif
