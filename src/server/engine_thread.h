/* The thread that owns the engine: it loads and unloads the model, turns tasks into jobs, and calls
 * moraine_engine_step. Which jobs share a batch is up to the engine's scheduler. */
#ifndef MR_SERVER_ENGINE_THREAD_H
#define MR_SERVER_ENGINE_THREAD_H

#include "server/api/http_error.h"
#include "server/health.h"
#include "server/load_orders.h"
#include "server/monitor.h"
#include "server/server.h"
#include "server/task.h"

typedef struct mr_engine_thread mr_engine_thread;

/* A task as it was a moment ago. */
typedef struct mr_task_status {
    uint64_t number;
    const char *api;
    mr_phase phase;
    double arrived;
    size_t prompt_tokens, prompt_done, generated;
} mr_task_status;

typedef struct mr_server_load {
    mr_task_status
        *tasks; /* oldest first; the caller frees them. NULL if there are none, or no RAM for them */
    size_t count, running, waiting;
} mr_server_load;

moraine_status mr_engine_thread_new(const mr_server_setup *setup, mr_monitor *monitor, mr_health *health,
                                    mr_load_orders *orders, mr_log *log, mr_engine_thread **thread,
                                    moraine_error *error);
void mr_engine_thread_free(mr_engine_thread *thread);
/* The thread's whole life. When it returns, every task has finished and the engine is closed. */
moraine_status mr_engine_thread_run(mr_engine_thread *thread, moraine_error *error);

/* Any thread may call these. A task that is taken must stay until it has finished. */
bool mr_engine_thread_submit(mr_engine_thread *thread, mr_task *task, mr_http_error *http_error);
mr_server_load mr_engine_thread_load(mr_engine_thread *thread);

#endif
