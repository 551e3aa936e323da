/* A job that waits for its caller, while the other jobs go on. */
#ifndef MR_ENGINE_SUSPENSION_H
#define MR_ENGINE_SUSPENSION_H

#include "moraine.h"

/* A suspended job keeps its lane, takes part in no pass, and is not asked for a mask. It may be suspended in
 * its own `on_token`, which gives up the drafts behind that token. */
void moraine_job_suspend(moraine_job *job, bool suspended);

#endif
