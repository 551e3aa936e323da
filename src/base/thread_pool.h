/* A pool of compute threads, pinned to physical cores, fastest first: each core gets one before any gets a
 * second. Workers spin for a short while after a job and then sleep. */
#ifndef MR_BASE_THREAD_POOL_H
#define MR_BASE_THREAD_POOL_H

#include "base/error.h"

typedef struct mr_thread_pool mr_thread_pool;

/* `thread` is below mr_thread_pool_threads and names per-thread scratch; the caller of mr_thread_pool_run is
 * thread 0. */
typedef void mr_thread_pool_item(void *context, uint32_t item, uint32_t thread);

/* The thread count that suits this machine and this process's affinity and CPU quota. */
uint32_t mr_thread_pool_default_threads(void);
/* The same, or more: for jobs of a millisecond, which gain from a second thread on a core. */
uint32_t mr_thread_pool_bulk_threads(void);
/* `threads` includes the caller. */
moraine_status mr_thread_pool_new(uint32_t threads, mr_thread_pool **pool, moraine_error *error);
void mr_thread_pool_free(mr_thread_pool *pool);
uint32_t mr_thread_pool_threads(const mr_thread_pool *pool);
/* Lets only the first `threads` threads take part in later jobs. The others sleep. */
void mr_thread_pool_limit(mr_thread_pool *pool, uint32_t threads);
/* Wakes sleeping workers, because a job is about to come. */
void mr_thread_pool_wake(mr_thread_pool *pool);
/* Runs items 0 to count - 1 and returns when all are done. It never waits for a worker that has not
 * claimed an item. Callers on several threads take turns. */
void mr_thread_pool_run(mr_thread_pool *pool, uint32_t count, mr_thread_pool_item *item, void *context);

/* Of a job of `count` items that ran now: those from `first` to before `end`, which `thread` would run in
 * their order, unless others steal the last ones. It suits prefetching. */
typedef struct mr_share {
    uint32_t first, end;
} mr_share;

mr_share mr_thread_pool_share(const mr_thread_pool *pool, uint32_t count, uint32_t thread);

/* Work of the caller's own, which must not use the pool. */
typedef struct mr_side_task {
    void (*run)(void *context); /* NULL for none */
    void *context;
} mr_side_task;

/* The same, but the caller does `side` before it takes any item, while the workers have begun. */
void mr_thread_pool_run_beside(mr_thread_pool *pool, uint32_t count, mr_thread_pool_item *item, void *context,
                               mr_side_task side);

#endif
