/* The thread that computes the slow token masks of constrained decoding, so that one request's grammar does
 * not delay the others' decode. It takes tasks in the order of their arrival, one mask at a time. Only the
 * engine's thread calls these. */
#ifndef MR_SERVER_MASKER_H
#define MR_SERVER_MASKER_H

#include "server/task.h"

typedef struct mr_masker mr_masker;

moraine_status mr_masker_new(mr_masker **masker, moraine_error *error);
/* It must have no task. */
void mr_masker_free(mr_masker *masker);

/* Queues the task if its mask is due, and resumes its job once that has been computed. In between, the task's
 * mr_turn belongs to the masker. */
void mr_masker_poll(mr_masker *masker, mr_task *task);
/* Takes the task off the queue, or cancels its computation, which takes under a millisecond. */
void mr_masker_cancel(mr_masker *masker, mr_task *task);

#endif
