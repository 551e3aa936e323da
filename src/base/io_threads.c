/* The I/O threads: a queue of numbered items behind one mutex. */
#include "base/io_threads.h"

#include <pthread.h>
#include <stdlib.h>

#define IDLE UINT32_MAX

typedef struct worker {
    mr_io_threads *io;
    pthread_t thread;
    uint32_t item; /* under way, or IDLE */
} worker;

struct mr_io_threads {
    pthread_mutex_t lock; /* guards everything, the workers' items too */
    pthread_cond_t posted, advanced;
    mr_io_task *task;
    void *context;
    uint32_t count, begun, awaited;
    moraine_error failure;
    bool closing;
    uint32_t worker_count;
    worker workers[];
};

/* Whether a wait for the first `awaited` items is over. */
static bool wait_is_over(const mr_io_threads *io) {
    bool failed = io->failure.status != MORAINE_OK;
    for (uint32_t i = 0; i < io->worker_count; i++)
        if (io->workers[i].item < (failed ? IDLE : io->awaited))
            return false;
    return failed || io->begun >= io->awaited;
}

/* The lock is held on entry and on return. */
static void run_next(mr_io_threads *io, worker *self) {
    self->item = io->begun++;
    pthread_mutex_unlock(&io->lock);
    moraine_error error;
    moraine_status status = io->task(io->context, self->item, &error);
    pthread_mutex_lock(&io->lock);
    self->item = IDLE;
    if (status != MORAINE_OK) {
        io->failure = error;
        io->count = io->begun;
    }
    if (wait_is_over(io))
        pthread_cond_signal(&io->advanced);
}

static void *serve(void *argument) {
    worker *self = argument;
    mr_io_threads *io = self->io;
    pthread_mutex_lock(&io->lock);
    while (!io->closing) {
        if (io->begun < io->count)
            run_next(io, self);
        else
            pthread_cond_wait(&io->posted, &io->lock);
    }
    pthread_mutex_unlock(&io->lock);
    return NULL;
}

moraine_status mr_io_threads_new(uint32_t threads, mr_io_threads **io, moraine_error *error) {
    mr_io_threads *created = *io = calloc(1, sizeof *created + threads * sizeof(worker));
    if (!created)
        return mr_fail_memory(error, "I/O threads");
    pthread_mutex_init(&created->lock, NULL);
    pthread_cond_init(&created->posted, NULL);
    pthread_cond_init(&created->advanced, NULL);
    for (; created->worker_count < threads; created->worker_count++) {
        worker *next = &created->workers[created->worker_count];
        *next = (worker){.io = created, .item = IDLE};
        if (pthread_create(&next->thread, NULL, serve, next) != 0)
            break;
    }
    if (created->worker_count > 0) /* fewer than were asked for are only slower */
        return MORAINE_OK;
    mr_io_threads_free(created);
    *io = NULL;
    return mr_fail(error, MORAINE_ERROR_MEMORY, "cannot start a thread: close other programs and try again");
}

void mr_io_threads_free(mr_io_threads *io) {
    if (!io)
        return;
    pthread_mutex_lock(&io->lock);
    io->closing = true;
    pthread_mutex_unlock(&io->lock);
    pthread_cond_broadcast(&io->posted);
    for (uint32_t i = 0; i < io->worker_count; i++)
        pthread_join(io->workers[i].thread, NULL);
    pthread_cond_destroy(&io->advanced);
    pthread_cond_destroy(&io->posted);
    pthread_mutex_destroy(&io->lock);
    free(io);
}

void mr_io_threads_start(mr_io_threads *io, uint32_t count, mr_io_task *task, void *context) {
    pthread_mutex_lock(&io->lock);
    io->task = task;
    io->context = context;
    io->count = io->awaited = count;
    io->begun = 0;
    io->failure.status = MORAINE_OK;
    pthread_mutex_unlock(&io->lock);
    for (uint32_t i = 0; i < count && i < io->worker_count; i++)
        pthread_cond_signal(&io->posted);
}

moraine_status mr_io_threads_wait(mr_io_threads *io, uint32_t count, moraine_error *error) {
    pthread_mutex_lock(&io->lock);
    io->awaited = count;
    while (!wait_is_over(io))
        pthread_cond_wait(&io->advanced, &io->lock);
    moraine_status status = io->failure.status;
    if (status != MORAINE_OK && error)
        *error = io->failure;
    pthread_mutex_unlock(&io->lock);
    return status;
}
