/* A thread that steps the idle engine while a chat waits for input, so that the engine still releases memory
 * when other programs need it. */
#ifndef MR_CLI_COMMANDS_IDLE_THREAD_H
#define MR_CLI_COMMANDS_IDLE_THREAD_H

#include "moraine.h"

#include <pthread.h>

typedef struct mr_idle_thread {
    moraine_engine *engine;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    bool started, stopping;
} mr_idle_thread;

/* Between these calls only the thread may use the engine. If no thread can be created, nothing steps it. */
void mr_idle_thread_start(mr_idle_thread *idle, moraine_engine *engine);
void mr_idle_thread_stop(mr_idle_thread *idle);

#endif
