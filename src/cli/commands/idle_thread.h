/* While a chat waits for its user, a thread steps the idle engine, so that it still gives memory back. */
#ifndef MR_CLI_COMMANDS_IDLE_THREAD_H
#define MR_CLI_COMMANDS_IDLE_THREAD_H

#include "moraine.h"

#include <pthread.h>

typedef struct mr_idle_thread {
    moraine_engine *engine;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t ended;
    bool kept, over;
} mr_idle_thread;

/* Between these two, the engine is the vigil's. Without a thread to be had, it just rests. */
void mr_idle_thread_start(mr_idle_thread *vigil, moraine_engine *engine);
void mr_idle_thread_stop(mr_idle_thread *vigil);

#endif
