/* The thread that computes those masks of allowed tokens that take too long for the engine's. It takes tasks
 * in the order of their arrival, one mask at a time. Only the engine's thread calls these. */
#ifndef MR_SERVER_MASKER_H
#define MR_SERVER_MASKER_H

#include "server/task.h"

typedef struct mr_masker mr_masker;

moraine_status mr_masker_new(mr_masker **masker, moraine_error *error);
/* It must have no task. */
void mr_masker_free(mr_masker *masker);

/* Takes the task's turn, if its mask is due; and lets its job go on, if that has been computed. */
void mr_masker_poll(mr_masker *masker, mr_task *task);
/* Gives the turn back, which takes under a millisecond. */
void mr_masker_cancel(mr_masker *masker, mr_task *task);

#endif
