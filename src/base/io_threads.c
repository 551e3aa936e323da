#include "base/io_threads.h"

#include <pthread.h>
#include <stdlib.h>

#define IDLE UINT32_MAX

typedef struct runner {
    mr_io_threads *errands;
    pthread_t thread;
    uint32_t item; /* under way, or IDLE */
} runner;

struct mr_io_threads {
    pthread_mutex_t lock; /* guards everything, the runners' items too */
    pthread_cond_t posted, advanced;
    mr_io_task *errand;
    void *context;
    uint32_t count, begun, awaited;
    moraine_error failure;
    bool closing;
    uint32_t runner_count;
    runner runners[];
};

/* Whether a wait for the first `awaited` items is over. */
static bool has_arrived(const mr_io_threads *errands) {
    bool failed = errands->failure.status != MORAINE_OK;
    for (uint32_t i = 0; i < errands->runner_count; i++)
        if (errands->runners[i].item < (failed ? IDLE : errands->awaited))
            return false;
    return failed || errands->begun >= errands->awaited;
}

/* The lock is held on entry and on return. */
static void run_next(mr_io_threads *errands, runner *self) {
    self->item = errands->begun++;
    pthread_mutex_unlock(&errands->lock);
    moraine_error error;
    moraine_status status = errands->errand(errands->context, self->item, &error);
    pthread_mutex_lock(&errands->lock);
    self->item = IDLE;
    if (status != MORAINE_OK) {
        errands->failure = error;
        errands->count = errands->begun;
    }
    if (has_arrived(errands))
        pthread_cond_signal(&errands->advanced);
}

static void *serve(void *argument) {
    runner *self = argument;
    mr_io_threads *errands = self->errands;
    pthread_mutex_lock(&errands->lock);
    while (!errands->closing) {
        if (errands->begun < errands->count)
            run_next(errands, self);
        else
            pthread_cond_wait(&errands->posted, &errands->lock);
    }
    pthread_mutex_unlock(&errands->lock);
    return NULL;
}

moraine_status mr_io_threads_new(uint32_t threads, mr_io_threads **errands, moraine_error *error) {
    mr_io_threads *created = *errands = calloc(1, sizeof *created + threads * sizeof(runner));
    if (!created)
        return mr_fail_memory(error, "reading threads");
    pthread_mutex_init(&created->lock, NULL);
    pthread_cond_init(&created->posted, NULL);
    pthread_cond_init(&created->advanced, NULL);
    for (; created->runner_count < threads; created->runner_count++) {
        runner *next = &created->runners[created->runner_count];
        *next = (runner){.errands = created, .item = IDLE};
        if (pthread_create(&next->thread, NULL, serve, next) != 0)
            break;
    }
    if (created->runner_count > 0) /* fewer than were asked for are only slower */
        return MORAINE_OK;
    mr_io_threads_free(created);
    *errands = NULL;
    return mr_fail(error, MORAINE_ERROR_MEMORY, "cannot start a thread: close other programs and try again");
}

void mr_io_threads_free(mr_io_threads *errands) {
    if (!errands)
        return;
    pthread_mutex_lock(&errands->lock);
    errands->closing = true;
    pthread_mutex_unlock(&errands->lock);
    pthread_cond_broadcast(&errands->posted);
    for (uint32_t i = 0; i < errands->runner_count; i++)
        pthread_join(errands->runners[i].thread, NULL);
    pthread_cond_destroy(&errands->advanced);
    pthread_cond_destroy(&errands->posted);
    pthread_mutex_destroy(&errands->lock);
    free(errands);
}

void mr_io_threads_start(mr_io_threads *errands, uint32_t count, mr_io_task *errand, void *context) {
    pthread_mutex_lock(&errands->lock);
    errands->errand = errand;
    errands->context = context;
    errands->count = errands->awaited = count;
    errands->begun = 0;
    errands->failure.status = MORAINE_OK;
    pthread_mutex_unlock(&errands->lock);
    for (uint32_t i = 0; i < count && i < errands->runner_count; i++)
        pthread_cond_signal(&errands->posted);
}

moraine_status mr_io_threads_wait(mr_io_threads *errands, uint32_t count, moraine_error *error) {
    pthread_mutex_lock(&errands->lock);
    errands->awaited = count;
    while (!has_arrived(errands))
        pthread_cond_wait(&errands->advanced, &errands->lock);
    moraine_status status = errands->failure.status;
    if (status != MORAINE_OK && error)
        *error = errands->failure;
    pthread_mutex_unlock(&errands->lock);
    return status;
}
