/* A work-stealing thread pool. A job is split into one contiguous range of items for each thread, so that a
 * thread streams through neighbouring memory and starting a job contends for nothing. A thread works through
 * its range from the front, then steals from the back of the others'.
 *
 * The caller is never pinned, as threads that it creates would inherit that; the first core is left to it. */
#include "base/thread_pool.h"

#include "base/cores.h"
#include "base/numbers.h"
#include "base/os.h"

#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define SPIN_SECONDS 20e-3   /* longer than the gaps between the jobs of a decode pass */
#define YIELD_SECONDS 200e-6 /* a spinning thread yields this often */
#define CROWDED_SECONDS 1e-3 /* a yield that takes this long shows that others need the processor */

enum { MAX_THREADS = 1024, LINE = 128, SPINS_PER_CLOCK = 64, RANGE_BITS = 24 };
enum { MAX_ITEMS = (1 << RANGE_BITS) - 1 };

/* Unclaimed items, as one word. The epoch keeps a thread that wakes late out of the next job. */
typedef struct range {
    uint64_t front : RANGE_BITS, back : RANGE_BITS, epoch : 16;
} range;

typedef struct job {
    mr_thread_pool_item *item;
    void *context;
    uint32_t base; /* added to the items of the ranges */
} job;

typedef struct worker {
    alignas(LINE) _Atomic range range;
    job job;                     /* stable for whoever holds an item of `range` */
    _Atomic uint32_t neighbours; /* the threads in this job */

    alignas(LINE) _Atomic uint32_t finished; /* items that this thread has ever run, modulo 2^32 */

    alignas(LINE) atomic_bool asleep;
    pthread_cond_t wakeup;
    pthread_t thread;
    mr_thread_pool *pool;
} worker;

struct mr_thread_pool {
    worker *workers;
    void *worker_memory;
    mr_cores *cores;
    uint32_t threads, started;
    _Atomic uint32_t active;
    atomic_bool stopping;
    pthread_mutex_t mutex; /* for falling asleep and waking */

    char padding[LINE];          /* workers read what is above; the caller writes what is below */
    pthread_mutex_t caller_lock; /* held by the caller whose job runs */
    uint32_t issued;
    uint16_t epoch;
};

/* ---- Waiting ---- */

typedef struct spinner {
    uint32_t spins;
    double start, last_yield;
} spinner;

/* One iteration of a spin wait. False when it would be better to sleep. */
static bool spin(spinner *wait) {
    mr_spin_pause();
    if (++wait->spins % SPINS_PER_CLOCK != 0)
        return true;
    double now = mr_seconds();
    if (wait->spins == SPINS_PER_CLOCK)
        wait->start = wait->last_yield = now;
    if (now - wait->last_yield < YIELD_SECONDS)
        return true;
    sched_yield();
    wait->last_yield = mr_seconds();
    return wait->last_yield - now < CROWDED_SECONDS && now - wait->start < SPIN_SECONDS;
}

static bool has_new_job(worker *self, uint16_t seen) {
    range now = atomic_load(&self->range);
    return now.epoch != seen || atomic_load(&self->pool->stopping);
}

static void sleep_until_woken(worker *self, uint16_t seen) {
    pthread_mutex_lock(&self->pool->mutex);
    atomic_store(&self->asleep, true);
    while (atomic_load(&self->asleep) && !has_new_job(self, seen))
        pthread_cond_wait(&self->wakeup, &self->pool->mutex);
    atomic_store(&self->asleep, false);
    pthread_mutex_unlock(&self->pool->mutex);
}

static void wake(worker *w) {
    pthread_mutex_lock(&w->pool->mutex);
    atomic_store(&w->asleep, false);
    pthread_mutex_unlock(&w->pool->mutex);
    pthread_cond_signal(&w->wakeup);
}

/* ---- Working ---- */

static bool claim(worker *from, uint16_t epoch, bool own, uint32_t *item) {
    range now = atomic_load_explicit(&from->range, memory_order_relaxed);
    while (now.epoch == epoch && now.front < now.back) {
        range rest = now;
        *item = own ? rest.front++ : --rest.back;
        if (atomic_compare_exchange_weak(&from->range, &now, rest))
            return true;
    }
    return false;
}

static void take_part(mr_thread_pool *pool, uint32_t thread, uint16_t epoch) {
    worker *self = &pool->workers[thread];
    uint32_t threads = atomic_load_explicit(&self->neighbours, memory_order_relaxed);
    uint32_t finished = atomic_load_explicit(&self->finished, memory_order_relaxed);
    for (uint32_t step = 0; step < threads; step++) {
        worker *from = &pool->workers[(thread + step) % threads];
        uint32_t before = finished;
        for (uint32_t item = 0; claim(from, epoch, step == 0, &item); finished++)
            from->job.item(from->job.context, from->job.base + item, thread);
        if (finished != before)
            atomic_store_explicit(&self->finished, finished, memory_order_release);
        for (uint32_t other = 0; step == 0 && other < threads; other++)
            __builtin_prefetch(&pool->workers[other].range); /* the misses overlap */
    }
}

static void *work(void *argument) {
    worker *self = argument;
    mr_thread_pool *pool = self->pool;
    uint32_t thread = (uint32_t)(self - pool->workers);
    mr_cores_pin(pool->cores, thread, pool->threads);

    uint16_t seen = 0;
    sleep_until_woken(self, seen);
    for (;;) {
        spinner wait = {0};
        while (!has_new_job(self, seen))
            if (thread >= pool->active || !spin(&wait)) {
                sleep_until_woken(self, seen);
                wait = (spinner){0};
            }
        if (atomic_load(&pool->stopping))
            return NULL;
        range now = atomic_load(&self->range);
        seen = now.epoch;
        take_part(pool, thread, seen);
    }
}

static void wake_first(mr_thread_pool *pool, uint32_t threads) {
    for (uint32_t thread = 1; thread < threads; thread++)
        if (atomic_load(&pool->workers[thread].asleep))
            wake(&pool->workers[thread]);
}

static bool all_finished(const mr_thread_pool *pool) {
    uint32_t finished = 0;
    for (uint32_t thread = 0; thread < pool->threads; thread++)
        finished += atomic_load_explicit(&pool->workers[thread].finished, memory_order_acquire);
    return finished == pool->issued;
}

static void run_once(mr_side_task *side) {
    if (side->run)
        side->run(side->context);
    side->run = NULL;
}

static mr_share share_of(uint64_t count, uint32_t thread, uint32_t threads) {
    return (mr_share){(uint32_t)(count * thread / threads), (uint32_t)(count * (thread + 1) / threads)};
}

mr_share mr_thread_pool_share(const mr_thread_pool *pool, uint32_t count, uint32_t thread) {
    const uint32_t active = pool->active, threads = MR_MIN(active, count);
    return thread < threads ? share_of(count, thread, threads) : (mr_share){count, count};
}

static void run_shared(mr_thread_pool *pool, uint32_t count, job what, mr_side_task *side) {
    const uint32_t active = pool->active, threads = MR_MIN(active, count);
    pthread_mutex_lock(&pool->caller_lock);
    pool->epoch++;
    pool->issued += count;
    for (uint32_t thread = 0; thread < threads; thread++) {
        worker *to = &pool->workers[thread];
        const mr_share items = share_of(count, thread, threads);
        const range share = {items.first, items.end, pool->epoch};
        to->job = what;
        atomic_store_explicit(&to->neighbours, threads, memory_order_relaxed);
        atomic_store_explicit(&to->range, share, memory_order_release);
    }
    atomic_thread_fence(memory_order_seq_cst); /* a worker sees its range, or is seen to be asleep */
    wake_first(pool, threads);

    run_once(side);
    take_part(pool, 0, pool->epoch);
    for (spinner wait = {0}; !all_finished(pool);)
        spin(&wait);
    pthread_mutex_unlock(&pool->caller_lock);
}

void mr_thread_pool_run(mr_thread_pool *pool, uint32_t count, mr_thread_pool_item *item, void *context) {
    mr_thread_pool_run_beside(pool, count, item, context, (mr_side_task){0});
}

void mr_thread_pool_run_beside(mr_thread_pool *pool, uint32_t count, mr_thread_pool_item *item, void *context,
                               mr_side_task side) {
    uint32_t done = 0;
    while (pool->active > 1 && count - done > 1) {
        uint32_t part = MR_MIN(count - done, MAX_ITEMS);
        run_shared(pool, part, (job){item, context, done}, &side);
        done += part;
    }
    run_once(&side);
    for (; done < count; done++)
        item(context, done, 0);
}

void mr_thread_pool_wake(mr_thread_pool *pool) {
    wake_first(pool, pool->active);
}

/* ---- The pool ---- */

uint32_t mr_thread_pool_default_threads(void) {
    mr_cores *cores = mr_cores_find();
    uint32_t threads = mr_cores_useful(cores);
    mr_cores_free(cores);
    return MR_MIN(threads, MAX_THREADS);
}

uint32_t mr_thread_pool_bulk_threads(void) {
    mr_cores *cores = mr_cores_find();
    uint32_t threads = mr_cores_useful_in_bulk(cores);
    mr_cores_free(cores);
    return MR_MIN(threads, MAX_THREADS);
}

static moraine_status start_workers(mr_thread_pool *pool, moraine_error *error) {
    for (; pool->started < pool->threads; pool->started++) {
        worker *w = &pool->workers[pool->started];
        w->pool = pool;
        pthread_cond_init(&w->wakeup, NULL);
        int failure = pthread_create(&w->thread, NULL, work, w);
        if (failure) {
            pthread_cond_destroy(&w->wakeup);
            return mr_fail(error, MORAINE_ERROR_MEMORY,
                           "cannot start thread %u of %u (%s): use fewer threads", pool->started + 1,
                           pool->threads, strerror(failure));
        }
    }
    return MORAINE_OK;
}

moraine_status mr_thread_pool_new(uint32_t threads, mr_thread_pool **pool, moraine_error *error) {
    *pool = NULL;
    if (threads < 1 || threads > MAX_THREADS)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "cannot run %u threads: choose from 1 to %d", threads,
                       MAX_THREADS);
    mr_thread_pool *made = calloc(1, sizeof *made);
    char *memory = calloc(threads * sizeof(worker) + LINE, 1);
    if (!made || !memory) {
        free(made);
        free(memory);
        return mr_fail_memory(error, "the thread pool");
    }
    made->worker_memory = memory;
    made->workers = (worker *)(memory + (LINE - (uintptr_t)memory % LINE));
    made->cores = threads > 1 ? mr_cores_find() : NULL;
    made->threads = threads;
    atomic_init(&made->active, threads);
    made->started = 1;
    pthread_mutex_init(&made->mutex, NULL);
    pthread_mutex_init(&made->caller_lock, NULL);

    moraine_status status = start_workers(made, error);
    if (status == MORAINE_OK)
        *pool = made;
    else
        mr_thread_pool_free(made);
    return status;
}

void mr_thread_pool_free(mr_thread_pool *pool) {
    if (!pool)
        return;
    atomic_store(&pool->stopping, true);
    for (uint32_t thread = 1; thread < pool->started; thread++) {
        wake(&pool->workers[thread]);
        pthread_join(pool->workers[thread].thread, NULL);
        pthread_cond_destroy(&pool->workers[thread].wakeup);
    }
    pthread_mutex_destroy(&pool->mutex);
    pthread_mutex_destroy(&pool->caller_lock);
    mr_cores_free(pool->cores);
    free(pool->worker_memory);
    free(pool);
}

uint32_t mr_thread_pool_threads(const mr_thread_pool *pool) {
    return pool->threads;
}

void mr_thread_pool_limit(mr_thread_pool *pool, uint32_t threads) {
    const uint32_t active = MR_MAX(1, MR_MIN(threads, pool->threads));
    if (active != pool->active) /* a store would take the line from every spinning worker */
        atomic_store_explicit(&pool->active, active, memory_order_relaxed);
}
