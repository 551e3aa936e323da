/* I/O threads, for work that waits on the disk. Unlike those of thread_pool.h, they may outnumber the cores,
 * they never spin, and the caller can do something else meanwhile. One job at a time, from one thread. */
#ifndef MR_BASE_IO_THREADS_H
#define MR_BASE_IO_THREADS_H

#include "base/error.h"

typedef struct mr_io_threads mr_io_threads;

typedef moraine_status mr_io_task(void *context, uint32_t item, moraine_error *error);

moraine_status mr_io_threads_new(uint32_t threads, mr_io_threads **io, moraine_error *error);
/* Drops the items that have not begun, and waits for the others. */
void mr_io_threads_free(mr_io_threads *io);
/* Begins items 0 to count - 1, in that order, and returns. The job before must be over. */
void mr_io_threads_start(mr_io_threads *io, uint32_t count, mr_io_task *task, void *context);
/* Waits until the first `count` items are done. If an item fails, the job is over when this reports it. */
moraine_status mr_io_threads_wait(mr_io_threads *io, uint32_t count, moraine_error *error);

#endif
