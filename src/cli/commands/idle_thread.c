/* Steps an idle engine twice a second. */
#include "cli/commands/idle_thread.h"

#include "base/os_process.h"

#define STEP_SECONDS 0.5

static void *step_until_stopped(void *context) {
    mr_idle_thread *idle = context;
    pthread_mutex_lock(&idle->lock);
    while (!idle->stopping) {
        mr_cond_wait_for(&idle->wake, &idle->lock, STEP_SECONDS);
        if (!idle->stopping)
            moraine_engine_step(idle->engine);
    }
    pthread_mutex_unlock(&idle->lock);
    return NULL;
}

void mr_idle_thread_start(mr_idle_thread *idle, moraine_engine *engine) {
    *idle = (mr_idle_thread){.engine = engine};
    pthread_mutex_init(&idle->lock, NULL);
    mr_cond_init(&idle->wake);
    idle->started = pthread_create(&idle->thread, NULL, step_until_stopped, idle) == 0;
}

void mr_idle_thread_stop(mr_idle_thread *idle) {
    pthread_mutex_lock(&idle->lock);
    idle->stopping = true;
    pthread_cond_signal(&idle->wake);
    pthread_mutex_unlock(&idle->lock);
    if (idle->started)
        pthread_join(idle->thread, NULL);
    pthread_cond_destroy(&idle->wake);
    pthread_mutex_destroy(&idle->lock);
}
