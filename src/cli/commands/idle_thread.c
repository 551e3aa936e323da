#include "cli/commands/idle_thread.h"

#include "base/os_process.h"

#define STEP_SECONDS 0.5

static void *keep(void *context) {
    mr_idle_thread *vigil = context;
    pthread_mutex_lock(&vigil->lock);
    while (!vigil->over) {
        mr_cond_wait_for(&vigil->ended, &vigil->lock, STEP_SECONDS);
        if (!vigil->over)
            moraine_engine_step(vigil->engine);
    }
    pthread_mutex_unlock(&vigil->lock);
    return NULL;
}

void mr_idle_thread_start(mr_idle_thread *vigil, moraine_engine *engine) {
    *vigil = (mr_idle_thread){.engine = engine};
    pthread_mutex_init(&vigil->lock, NULL);
    mr_cond_init(&vigil->ended);
    vigil->kept = pthread_create(&vigil->thread, NULL, keep, vigil) == 0;
}

void mr_idle_thread_stop(mr_idle_thread *vigil) {
    pthread_mutex_lock(&vigil->lock);
    vigil->over = true;
    pthread_cond_signal(&vigil->ended);
    pthread_mutex_unlock(&vigil->lock);
    if (vigil->kept)
        pthread_join(vigil->thread, NULL);
    pthread_cond_destroy(&vigil->ended);
    pthread_mutex_destroy(&vigil->lock);
}
