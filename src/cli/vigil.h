/* While a chat waits for its user, a thread steps the idle engine, so that it still gives memory back. */
#ifndef MR_CLI_VIGIL_H
#define MR_CLI_VIGIL_H

#include "moraine.h"

#include <pthread.h>

typedef struct mr_vigil {
    moraine_engine *engine;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t ended;
    bool kept, over;
} mr_vigil;

/* Between these two, the engine is the vigil's. Without a thread to be had, it just rests. */
void mr_vigil_begin(mr_vigil *vigil, moraine_engine *engine);
void mr_vigil_end(mr_vigil *vigil);

#endif
