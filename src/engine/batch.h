/* A batch: the rows of several jobs in one forward pass. */
#ifndef MR_ENGINE_BATCH_H
#define MR_ENGINE_BATCH_H

#include "engine/job.h"

/* A job's rows in a batch. */
typedef struct mr_batch_item {
    moraine_job *job;
    uint32_t committed; /* rows of known tokens */
    /* The prompt's last rows, behind its last checkpoint. They run as speculative rows, which leaves the
     * state as that checkpoint needs it, so it can be copied after the first token has gone out. */
    uint32_t held;
    uint32_t drafts;   /* speculative rows behind them, which the pass verifies */
    uint32_t upcoming; /* as in mr_span */
    uint32_t sampled;  /* tokens, once the pass has run */
} mr_batch_item;

/* Runs a pass, which advances its jobs or else invalidates their slots. Returns whether it succeeded. */
bool mr_batch_run(moraine_engine *engine, mr_batch_item *items, uint32_t count);

#endif
