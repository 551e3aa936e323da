/* Threads for work that waits on the disk. Unlike the compute pool's, they may outnumber the cores, they
 * never spin, and the caller can do something else meanwhile. One job at a time, from one thread. */
#ifndef MR_BASE_ERRANDS_H
#define MR_BASE_ERRANDS_H

#include "base/error.h"

typedef struct mr_errands mr_errands;

typedef moraine_status mr_errand(void *context, uint32_t item, moraine_error *error);

moraine_status mr_errands_new(uint32_t threads, mr_errands **errands, moraine_error *error);
/* Drops the items that have not begun, and waits for the others. */
void mr_errands_free(mr_errands *errands);
/* Begins items 0 to count - 1, in that order, and returns. The job before must be over. */
void mr_errands_start(mr_errands *errands, uint32_t count, mr_errand *errand, void *context);
/* Waits until the first `count` items are done. If an item fails, the job is over when this reports it. */
moraine_status mr_errands_wait(mr_errands *errands, uint32_t count, moraine_error *error);

#endif
