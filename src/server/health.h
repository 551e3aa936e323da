/* Whether the engine can answer requests. Its thread writes this, and any thread reads it. */
#ifndef MR_SERVER_HEALTH_H
#define MR_SERVER_HEALTH_H

#include "server/log.h"

#include <stdatomic.h>

/* The fields are private. */
typedef struct mr_health {
    mr_log *log;
    _Atomic double heartbeat_at; /* 0 until the first */
    pthread_mutex_t lock;        /* for the rest */
    moraine_error failure;
    mr_throttle stall_throttle;
} mr_health;

void mr_health_init(mr_health *health, mr_log *log);
void mr_health_free(mr_health *health);

/* The engine's thread is alive: it has ended a step, or a layer of a long one. */
void mr_health_heartbeat(mr_health *health);
/* NULL says that the engine works again. */
void mr_health_set_failure(mr_health *health, const moraine_error *failure);
/* The failure is too old to say anything. */
void mr_health_forget_failure(mr_health *health);
/* NULL if all is well. Otherwise "failed" or "stalled", and `cause` says more. */
const char *mr_health_check(mr_health *health, moraine_error *cause);

#endif
