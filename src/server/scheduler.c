#include "server/scheduler.h"

#include "base/os.h"
#include "base/os_process.h"

#include <math.h>
#include <stdlib.h>

#define SAMPLE_SECONDS 0.5 /* between two looks at the engine's figures */

enum {
    NAP_MILLISECONDS = 100, /* an idle thread asks for its order this often */
    DEVICE_STRIKES = 3,     /* steps that fail on the device, with no answer finished in between */
};

typedef struct counts {
    double time;
    uint64_t read, generated, hits, misses;
} counts;

struct mr_scheduler {
    const mr_server_setup *setup;
    mr_monitor *monitor;
    mr_log *log;

    pthread_mutex_t lock; /* for the next four */
    pthread_cond_t arrival;
    mr_task **tasks; /* unfinished, oldest first */
    size_t count, capacity;
    bool open;

    /* The rest is the thread's own. */
    moraine_engine *engine;
    mr_task **round; /* a copy of `tasks` */
    size_t round_count;
    uint64_t read, generated; /* by the tasks that have finished */
    counts samples[2];        /* the older one first */
    bool stale;               /* the engine has worked since the last sample */
    double stop_at;           /* 0 until it drains */
    uint32_t strikes;
    moraine_error device_error;
};

moraine_status mr_scheduler_new(const mr_server_setup *setup, mr_monitor *monitor, mr_log *log,
                                mr_scheduler **scheduler, moraine_error *error) {
    mr_scheduler *s = *scheduler = calloc(1, sizeof *s);
    if (!s)
        return mr_fail_memory(error, "the scheduler");
    *s = (mr_scheduler){.setup = setup, .monitor = monitor, .log = log};
    mr_cond_init(&s->arrival);
    pthread_mutex_init(&s->lock, NULL);
    return MORAINE_OK;
}

void mr_scheduler_free(mr_scheduler *scheduler) {
    if (!scheduler)
        return;
    pthread_mutex_destroy(&scheduler->lock);
    pthread_cond_destroy(&scheduler->arrival);
    free(scheduler->tasks);
    free(scheduler->round);
    free(scheduler);
}

/* ---- For any thread ---- */

bool mr_scheduler_submit(mr_scheduler *scheduler, mr_task *task, mr_fault *fault) {
    pthread_mutex_lock(&scheduler->lock);
    size_t count = scheduler->count;
    bool open = scheduler->open, taken = open && count < scheduler->capacity;
    if (taken)
        scheduler->tasks[scheduler->count++] = task;
    pthread_mutex_unlock(&scheduler->lock);
    if (taken)
        pthread_cond_signal(&scheduler->arrival);
    else if (open)
        mr_fault_set(fault, 429, "queue_full",
                     "the server is full, with %zu running or waiting: try again shortly, or raise --queue",
                     count);
    else
        mr_fault_set(fault, 503, "stopping", "the server is shutting down");
    return taken;
}

mr_workload mr_scheduler_workload(mr_scheduler *scheduler) {
    mr_workload load = {0};
    pthread_mutex_lock(&scheduler->lock);
    load.tasks = scheduler->count ? malloc(scheduler->count * sizeof *load.tasks) : NULL;
    for (size_t i = 0; i < scheduler->count; i++) {
        const mr_task *t = scheduler->tasks[i];
        mr_glimpse glimpse = {t->number,      t->api,      t->phase, t->arrived, t->request.prompt_count,
                              t->prompt_done, t->generated};
        ++*(glimpse.phase == MR_PHASE_WAITING ? &load.waiting : &load.running);
        if (load.tasks)
            load.tasks[load.count++] = glimpse;
    }
    pthread_mutex_unlock(&scheduler->lock);
    return load;
}

/* ---- Figures ---- */

static void add_tokens(const mr_task *task, uint64_t *read, uint64_t *generated) {
    *read += task->progress.done - task->progress.reused;
    *generated += task->generated;
}

static void sample(mr_scheduler *s) {
    const moraine_stats *stats = moraine_engine_stats(s->engine);
    counts now = {mr_seconds(), s->read, s->generated, stats->expert_hits, stats->expert_misses};
    for (size_t i = 0; i < s->round_count; i++)
        if (s->round[i])
            add_tokens(s->round[i], &now.read, &now.generated);
    const counts *then = &s->samples[0];
    double seconds = now.time - then->time;
    mr_rates rates = {mr_per((double)(now.read - then->read), seconds),
                      mr_per((double)(now.generated - then->generated), seconds),
                      mr_hit_rate(now.hits - then->hits, now.misses - then->misses)};
    mr_monitor_sample(s->monitor, s->engine, stats, rates);
    s->samples[0] = s->samples[1];
    s->samples[1] = now;
    s->stale = false;
}

/* ---- Loading ---- */

static mr_order current_order(const mr_scheduler *s) {
    return s->setup->order(s->setup->options.user);
}

static bool on_loading(void *user, const char *stage, uint64_t done, uint64_t total) {
    mr_scheduler *s = user;
    const moraine_options *theirs = &s->setup->options;
    if (s->engine) /* a later stage must not make this thread wait for the terminal */
        return true;
    mr_monitor_loading(s->monitor, stage, done, total);
    return (!theirs->progress || theirs->progress(theirs->user, stage, done, total)) &&
           current_order(s) == MR_ORDER_SERVE;
}

static void on_notice(void *user, const char *message) {
    mr_log_add(((mr_scheduler *)user)->log, "%s", message);
}

static moraine_status load(mr_scheduler *s, moraine_error *error) {
    moraine_options options = s->setup->options;
    options.user = s;
    options.progress = on_loading;
    options.notice = on_notice;
    moraine_engine *engine = NULL;
    MR_TRY(moraine_engine_open(s->setup->model, &options, &engine, error));
    s->engine = engine;
    const moraine_plan *plan = moraine_engine_plan(engine);
    size_t capacity = (size_t)plan->batch + s->setup->queue;
    mr_task **tasks = calloc(capacity, sizeof(mr_task *));
    s->round = calloc(capacity, sizeof(mr_task *));
    pthread_mutex_lock(&s->lock);
    s->tasks = tasks;
    s->capacity = capacity;
    s->open = tasks && s->round;
    pthread_mutex_unlock(&s->lock);
    if (!tasks || !s->round)
        return mr_fail_memory(error, "the queue");
    sample(s);
    mr_monitor_ready(s->monitor, plan);
    mr_log_add(s->log, "ready after %.1f s: %s, a context of %u tokens, %u at once",
               moraine_engine_stats(engine)->load_seconds, plan->device ? plan->device : "CPU",
               plan->max_context, plan->batch);
    return MORAINE_OK;
}

/* ---- Serving ---- */

/* Copies the list of tasks, after a nap if there are none and `may_nap`. */
static void gather(mr_scheduler *s, bool may_nap) {
    pthread_mutex_lock(&s->lock);
    if (!s->count && may_nap)
        mr_cond_wait_for(&s->arrival, &s->lock, NAP_MILLISECONDS / 1e3);
    s->round_count = s->count;
    memcpy(s->round, s->tasks, s->count * sizeof(mr_task *));
    pthread_mutex_unlock(&s->lock);
}

static void retire(mr_scheduler *s, size_t index, const moraine_result *result) {
    mr_task *task = s->round[index];
    s->round[index] = NULL;
    add_tokens(task, &s->read, &s->generated);
    pthread_mutex_lock(&s->lock);
    size_t kept = 0;
    for (size_t i = 0; i < s->count; i++)
        if (s->tasks[i] != task)
            s->tasks[kept++] = s->tasks[i];
    s->count = kept;
    pthread_mutex_unlock(&s->lock);
    mr_task_finish(task, result);
}

/* Starts the new tasks, and ends those that must not go on. */
static void admit(mr_scheduler *s, bool stopping) {
    for (size_t i = 0; i < s->round_count; i++) {
        mr_task *task = s->round[i];
        bool ends = stopping || atomic_load(&task->abandoned);
        if (task->job && !ends)
            continue;
        moraine_result result = {.finish = MORAINE_FINISH_CANCELLED,
                                 .prompt_tokens = task->request.prompt_count};
        if (task->job) {
            moraine_job_cancel(task->job);
            result = *moraine_job_result(task->job);
        } else if (!ends) {
            if (mr_task_start(task, s->engine, &result.error) == MORAINE_OK)
                continue;
            result.finish = MORAINE_FINISH_ERROR;
        }
        if (stopping) {
            result.finish = MORAINE_FINISH_ERROR;
            mr_error_set(&result.error, MORAINE_CANCELLED, "the server was stopped before the answer's end");
        }
        retire(s, i, &result);
    }
}

static void collect(mr_scheduler *s) {
    bool device_failed = false;
    for (size_t i = 0; i < s->round_count; i++) {
        if (!s->round[i])
            continue;
        const moraine_result *result = moraine_job_result(s->round[i]->job);
        if (!result) {
            mr_task_publish(s->round[i]);
            continue;
        }
        if (result->finish != MORAINE_FINISH_ERROR) {
            s->strikes = 0;
        } else if (result->error.status == MORAINE_ERROR_DEVICE) {
            device_failed = true;
            s->device_error = result->error;
        }
        retire(s, i, result);
    }
    s->strikes += device_failed;
}

static void start_draining(mr_scheduler *s) {
    pthread_mutex_lock(&s->lock);
    s->open = false;
    size_t count = s->count;
    pthread_mutex_unlock(&s->lock);
    s->stop_at = mr_seconds() + s->setup->drain_seconds;
    mr_monitor_draining(s->monitor);
    mr_log_add(s->log, "shutting down, with %zu running or waiting", count);
}

static void serve(mr_scheduler *s) {
    for (;;) {
        mr_order order = s->strikes < DEVICE_STRIKES ? current_order(s) : MR_ORDER_STOP;
        if (order != MR_ORDER_SERVE && !s->stop_at)
            start_draining(s);
        gather(s, !s->stop_at && !s->stale);
        if (s->round_count) {
            admit(s, s->stop_at && (order == MR_ORDER_STOP || mr_seconds() >= s->stop_at));
            moraine_engine_step(s->engine);
            collect(s);
            s->stale = true;
        } else if (s->stop_at) {
            return;
        } else {
            moraine_engine_step(s->engine); /* puts away what the last job left, and watches the memory */
        }
        if ((s->stale && !s->round_count) || mr_seconds() - s->samples[1].time >= SAMPLE_SECONDS)
            sample(s);
    }
}

moraine_status mr_scheduler_run(mr_scheduler *scheduler, moraine_error *error) {
    moraine_status status = load(scheduler, error);
    if (status == MORAINE_OK)
        serve(scheduler);
    moraine_engine_close(scheduler->engine);
    if (scheduler->strikes >= DEVICE_STRIKES)
        return mr_fail(error, MORAINE_ERROR_DEVICE, "the GPU keeps failing: %s",
                       scheduler->device_error.message);
    return status == MORAINE_CANCELLED ? MORAINE_OK : status;
}
