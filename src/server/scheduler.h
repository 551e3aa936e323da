/* The thread that owns the engine: it loads the model, turns tasks into jobs, and steps them. */
#ifndef MR_SERVER_SCHEDULER_H
#define MR_SERVER_SCHEDULER_H

#include "server/fault.h"
#include "server/health.h"
#include "server/monitor.h"
#include "server/server.h"
#include "server/task.h"

typedef struct mr_scheduler mr_scheduler;

/* A task as it was a moment ago. */
typedef struct mr_glimpse {
    uint64_t number;
    const char *api;
    mr_phase phase;
    double arrived;
    size_t prompt_tokens, prompt_done, generated;
} mr_glimpse;

typedef struct mr_workload {
    mr_glimpse *tasks; /* oldest first; the caller frees them. NULL if there are none, or no RAM for them */
    size_t count, running, waiting;
} mr_workload;

moraine_status mr_scheduler_new(const mr_server_setup *setup, mr_monitor *monitor, mr_health *health,
                                mr_log *log, mr_scheduler **scheduler, moraine_error *error);
void mr_scheduler_free(mr_scheduler *scheduler);
/* The thread's whole life. When it returns, every task has finished and the engine is closed. */
moraine_status mr_scheduler_run(mr_scheduler *scheduler, moraine_error *error);

/* Any thread may call these. A task that is taken must stay until it has finished. */
bool mr_scheduler_submit(mr_scheduler *scheduler, mr_task *task, mr_fault *fault);
mr_workload mr_scheduler_workload(mr_scheduler *scheduler);

#endif
