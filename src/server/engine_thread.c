#include "server/engine_thread.h"

#include "base/os.h"
#include "base/os_process.h"
#include "base/work.h"
#include "server/masker.h"

#include <math.h>
#include <stdlib.h>

#define SAMPLE_SECONDS 0.5 /* between two looks at the engine's figures */
#define PROBE_SECONDS 2.0  /* between two probes of an engine that fails */

enum {
    NAP_MILLISECONDS = 100, /* an idle thread asks for its order this often */
    MOST_STRIKES =
        3, /* probes that fail, or steps that fail on the device, with no answer finished in between */
};

typedef struct counts {
    double time;
    uint64_t read, generated, hits, misses;
} counts;

struct mr_engine_thread {
    const mr_server_setup *setup;
    mr_monitor *monitor;
    mr_health *health;
    mr_log *log;

    pthread_mutex_t lock; /* for the next four */
    pthread_cond_t arrival;
    mr_task **tasks; /* unfinished, oldest first */
    size_t count, capacity;
    bool open;

    /* The rest is the thread's own. */
    moraine_engine *engine;
    mr_masker *masker;
    mr_task **round; /* a copy of `tasks` */
    size_t round_count;
    uint64_t read, generated; /* by the tasks that have finished */
    counts samples[2];        /* the older one first */
    bool stale;               /* the engine has worked since the last sample */
    double stop_at;           /* 0 until it drains */
    uint32_t strikes;
    bool suspect;       /* a request has failed for the engine's fault, and none has succeeded since */
    moraine_job *probe; /* or NULL */
    double probe_at;
    moraine_error fatal; /* why the engine has failed for good */
};

moraine_status mr_engine_thread_new(const mr_server_setup *setup, mr_monitor *monitor, mr_health *health,
                                    mr_log *log, mr_engine_thread **scheduler, moraine_error *error) {
    mr_engine_thread *s = *scheduler = calloc(1, sizeof *s);
    if (!s)
        return mr_fail_memory(error, "the scheduler");
    *s = (mr_engine_thread){.setup = setup, .monitor = monitor, .health = health, .log = log};
    mr_cond_init(&s->arrival);
    pthread_mutex_init(&s->lock, NULL);
    return mr_masker_new(&s->masker, error);
}

void mr_engine_thread_free(mr_engine_thread *scheduler) {
    if (!scheduler)
        return;
    mr_masker_free(scheduler->masker);
    pthread_mutex_destroy(&scheduler->lock);
    pthread_cond_destroy(&scheduler->arrival);
    free(scheduler->tasks);
    free(scheduler->round);
    free(scheduler);
}

/* ---- For any thread ---- */

bool mr_engine_thread_submit(mr_engine_thread *scheduler, mr_task *task, mr_http_error *fault) {
    pthread_mutex_lock(&scheduler->lock);
    size_t count = scheduler->count;
    bool open = scheduler->open, taken = open && count < scheduler->capacity;
    if (taken)
        scheduler->tasks[scheduler->count++] = task;
    pthread_mutex_unlock(&scheduler->lock);
    if (taken)
        pthread_cond_signal(&scheduler->arrival);
    else if (open)
        mr_http_error_set(
            fault, 429, "queue_full",
            "the server is full, with %zu running or waiting: try again shortly, or raise --queue", count);
    else
        mr_http_error_set(fault, 503, "stopping", "the server is shutting down");
    return taken;
}

mr_server_load mr_engine_thread_load(mr_engine_thread *scheduler) {
    mr_server_load load = {0};
    pthread_mutex_lock(&scheduler->lock);
    load.tasks = scheduler->count ? malloc(scheduler->count * sizeof *load.tasks) : NULL;
    for (size_t i = 0; i < scheduler->count; i++) {
        const mr_task *t = scheduler->tasks[i];
        mr_task_status glimpse = {t->number,      t->api,      t->phase, t->arrived, t->request.prompt_count,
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

static void sample(mr_engine_thread *s) {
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

static mr_server_command current_order(const mr_engine_thread *s) {
    return s->setup->command(s->setup->options.user);
}

static bool on_loading(void *user, const char *stage, uint64_t done, uint64_t total) {
    mr_engine_thread *s = user;
    const moraine_options *theirs = &s->setup->options;
    if (s->engine) /* a later stage must not make this thread wait for the terminal */
        return true;
    mr_monitor_loading(s->monitor, stage, done, total);
    return (!theirs->progress || theirs->progress(theirs->user, stage, done, total)) &&
           current_order(s) == MR_SERVER_SERVE;
}

static bool go_on_loading(void *user) {
    return current_order(user) == MR_SERVER_SERVE;
}

static void on_notice(void *user, const char *message) {
    mr_log_add(((mr_engine_thread *)user)->log, "%s", message);
}

static moraine_status load(mr_engine_thread *s, moraine_error *error) {
    moraine_options options = s->setup->options;
    options.user = s;
    options.progress = on_loading;
    options.notice = on_notice;
    moraine_engine *engine = NULL;
    mr_work_begin((mr_supervisor){.user = s, .proceed = go_on_loading});
    const moraine_status status = moraine_engine_open(s->setup->model, &options, &engine, error);
    mr_work_end();
    MR_TRY(status);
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
    s->setup->reached(s->setup->options.user, MR_MILESTONE_READY);
    mr_health_heartbeat(s->health);
    mr_monitor_ready(s->monitor, plan);
    mr_log_add(s->log, "ready after %.1f s: %s, a context of %u tokens, %u at once",
               moraine_engine_stats(engine)->load_seconds, plan->device ? plan->device : "CPU",
               plan->max_context, plan->batch);
    return MORAINE_OK;
}

/* ---- Health ---- */

static bool beat(void *user) {
    mr_health_heartbeat(((mr_engine_thread *)user)->health);
    return true;
}

static void fail_for_good(mr_engine_thread *s, const moraine_error *error) {
    if (s->fatal.status != MORAINE_OK)
        return;
    s->fatal = *error;
    mr_health_set_failure(s->health, error);
    s->setup->reached(s->setup->options.user, MR_MILESTONE_FAILED);
}

static void check_files(mr_engine_thread *s) {
    moraine_error error;
    if (moraine_engine_check(s->engine, &error) != MORAINE_OK)
        fail_for_good(s, &error);
}

static void strike(mr_engine_thread *s, const moraine_error *error) {
    moraine_error fatal;
    mr_error_set(&fatal, error->status, "the %s keeps failing: %s",
                 error->status == MORAINE_ERROR_DEVICE ? "GPU" : "engine", error->message);
    mr_health_set_failure(s->health, error);
    if (++s->strikes >= MOST_STRIKES)
        fail_for_good(s, &fatal);
}

static void note_success(mr_engine_thread *s) {
    if (s->suspect && s->fatal.status == MORAINE_OK)
        mr_health_set_failure(s->health, NULL);
    s->suspect = false;
    s->strikes = 0;
}

static bool is_engines_fault(moraine_status status) {
    return status == MORAINE_ERROR_DEVICE || status == MORAINE_ERROR_IO || status == MORAINE_ERROR_FORMAT ||
           status == MORAINE_ERROR_MEMORY;
}

/* A load balancer sends nothing to a server that is not healthy, so an idle one finds out by itself whether
 * it can answer: it asks for one token. RAM may come back at any time, so a lack of it ends nothing. */
static void probe(mr_engine_thread *s) {
    const moraine_result *result = s->probe ? moraine_job_result(s->probe) : NULL;
    if (result) {
        if (result->finish != MORAINE_FINISH_ERROR)
            note_success(s);
        else if (result->error.status != MORAINE_ERROR_MEMORY)
            strike(s, &result->error);
        else
            mr_health_set_failure(s->health, &result->error);
        moraine_job_free(s->probe);
        s->probe = NULL;
    } else if (s->suspect && !s->probe && !s->round_count && mr_seconds() >= s->probe_at) {
        const moraine_request request = {.size = sizeof request,
                                         .prompt = &(moraine_token){0},
                                         .prompt_count = 1,
                                         .max_new = 1,
                                         .no_cache = true};
        moraine_error error;
        if (moraine_job_start(s->engine, &request, &s->probe, &error) != MORAINE_OK)
            mr_health_set_failure(s->health, &error);
        s->probe_at = mr_seconds() + PROBE_SECONDS;
    }
}

/* ---- Serving ---- */

/* Copies the list of tasks, after a nap if there are none and `may_nap`. */
static void gather(mr_engine_thread *s, bool may_nap) {
    pthread_mutex_lock(&s->lock);
    if (!s->count && may_nap)
        mr_cond_wait_for(&s->arrival, &s->lock, NAP_MILLISECONDS / 1e3);
    s->round_count = s->count;
    memcpy(s->round, s->tasks, s->count * sizeof(mr_task *));
    pthread_mutex_unlock(&s->lock);
}

static void retire(mr_engine_thread *s, size_t index, const moraine_result *result) {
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
    mr_masker_cancel(s->masker, task);
    mr_task_finish(task, result);
}

/* Starts the new tasks, and ends those that must not go on. */
static void admit(mr_engine_thread *s, bool stopping) {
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
            if (s->fatal.status != MORAINE_OK)
                result.error = s->fatal;
        }
        retire(s, i, &result);
    }
}

static void collect(mr_engine_thread *s) {
    moraine_error device_error = {0};
    for (size_t i = 0; i < s->round_count; i++) {
        if (!s->round[i])
            continue;
        const moraine_result *result = moraine_job_result(s->round[i]->job);
        if (!result) {
            mr_task_publish(s->round[i]);
            mr_masker_poll(s->masker, s->round[i]);
            continue;
        }
        if (result->finish != MORAINE_FINISH_ERROR && result->generated_tokens)
            note_success(s);
        s->suspect |= is_engines_fault(result->error.status);
        if (result->error.status == MORAINE_ERROR_DEVICE)
            device_error = result->error;
        retire(s, i, result);
    }
    if (device_error.status != MORAINE_OK && s->fatal.status == MORAINE_OK)
        strike(s, &device_error);
}

static void start_draining(mr_engine_thread *s) {
    pthread_mutex_lock(&s->lock);
    s->open = false;
    size_t count = s->count;
    pthread_mutex_unlock(&s->lock);
    s->stop_at = mr_seconds() + s->setup->drain_seconds;
    mr_monitor_draining(s->monitor);
    mr_log_add(s->log, "shutting down, with %zu running or waiting", count);
}

static void serve(mr_engine_thread *s) {
    for (;;) {
        mr_health_heartbeat(s->health);
        check_files(s);
        mr_server_command order = s->fatal.status == MORAINE_OK ? current_order(s) : MR_SERVER_STOP;
        if (order != MR_SERVER_SERVE && !s->stop_at)
            start_draining(s);
        gather(s, !s->stop_at && !s->stale && !s->probe);
        if (s->round_count) {
            admit(s, s->stop_at && (order == MR_SERVER_STOP || mr_seconds() >= s->stop_at));
            moraine_engine_step(s->engine);
            collect(s);
            s->stale = true;
        } else if (s->stop_at) {
            return;
        } else {
            moraine_engine_step(s->engine); /* puts away what the last job left, and watches the memory */
        }
        if (s->fatal.status == MORAINE_OK)
            probe(s);
        if ((s->stale && !s->round_count) || mr_seconds() - s->samples[1].time >= SAMPLE_SECONDS)
            sample(s);
    }
}

moraine_status mr_engine_thread_run(mr_engine_thread *scheduler, moraine_error *error) {
    moraine_status status = load(scheduler, error);
    mr_work_begin((mr_supervisor){.user = scheduler, .proceed = beat});
    if (status == MORAINE_OK)
        serve(scheduler);
    mr_work_end();
    moraine_job_free(scheduler->probe);
    moraine_engine_close(scheduler->engine);
    if (scheduler->fatal.status != MORAINE_OK)
        return mr_fail(error, scheduler->fatal.status, "%s", scheduler->fatal.message);
    return status == MORAINE_CANCELLED ? MORAINE_OK : status;
}
