/* The loop of the engine's thread: admit tasks, step the engine, publish their output. It also samples
 * statistics, probes an engine that fails, unloads and wakes it, and drains at shutdown. */
#include "server/engine_thread.h"

#include "base/numbers.h"
#include "base/os.h"
#include "base/os_process.h"
#include "base/work.h"
#include "server/masker.h"

#include <math.h>
#include <stdlib.h>

#define SAMPLE_SECONDS 0.5 /* between two samples of the engine's statistics */
#define PROBE_SECONDS 2.0  /* between two probes of an engine that fails */
#define WAKE_FAILURE_SECONDS                                                                                 \
    10.0 /* for which /health reports one, as only the next request can tell more                            \
          */

enum {
    IDLE_MILLISECONDS = 100, /* an idle thread polls for its command this often */
    MAX_FAILURES = 3,        /* failed probes, or steps that fail on the device, in a row */
};

typedef struct counts {
    double time;
    uint64_t prefilled, generated, hits, misses;
} counts;

struct mr_engine_thread {
    const mr_server_setup *setup;
    mr_monitor *monitor;
    mr_health *health;
    mr_load_orders *orders;
    mr_log *log;

    pthread_mutex_t lock; /* for the next four */
    pthread_cond_t arrival;
    mr_task **tasks; /* unfinished, oldest first */
    size_t count, capacity;
    bool open;

    /* The rest is the thread's own. */
    moraine_engine *engine;
    mr_masker *masker;
    mr_task **active; /* a copy of `tasks` */
    size_t active_count;
    uint64_t prefilled, generated; /* by the tasks that have finished */
    counts samples[2];             /* the older one first */
    bool stale;                    /* the engine has worked since the last sample */
    double stop_at;                /* 0 until it drains */
    uint32_t failures;
    bool suspect;       /* a request has failed because of the engine, and none has succeeded since */
    moraine_job *probe; /* or NULL */
    double probe_at;
    bool unloaded;
    double idle_since;
    double wake_failed_at; /* or 0 */
    moraine_stats earlier; /* as of the last unloading; the engine counts from its loading */
    moraine_error fatal;   /* why the engine has failed fatally */
};

moraine_status mr_engine_thread_new(const mr_server_setup *setup, mr_monitor *monitor, mr_health *health,
                                    mr_load_orders *orders, mr_log *log, mr_engine_thread **thread,
                                    moraine_error *error) {
    mr_engine_thread *e = *thread = calloc(1, sizeof *e);
    if (!e)
        return mr_fail_memory(error, "the server");
    *e = (mr_engine_thread){
        .setup = setup, .monitor = monitor, .health = health, .orders = orders, .log = log};
    mr_cond_init(&e->arrival);
    pthread_mutex_init(&e->lock, NULL);
    return mr_masker_new(&e->masker, error);
}

void mr_engine_thread_free(mr_engine_thread *thread) {
    if (!thread)
        return;
    mr_masker_free(thread->masker);
    pthread_mutex_destroy(&thread->lock);
    pthread_cond_destroy(&thread->arrival);
    free(thread->tasks);
    free(thread->active);
    free(thread);
}

/* ---- For any thread ---- */

bool mr_engine_thread_submit(mr_engine_thread *thread, mr_task *task, mr_http_error *http_error) {
    pthread_mutex_lock(&thread->lock);
    size_t count = thread->count;
    bool open = thread->open, taken = open && count < thread->capacity;
    if (taken)
        thread->tasks[thread->count++] = task;
    pthread_mutex_unlock(&thread->lock);
    if (taken)
        pthread_cond_signal(&thread->arrival);
    else if (open)
        mr_http_error_set(
            http_error, 429, "queue_full",
            "the server is full, with %zu running or waiting: try again shortly, or raise --queue", count);
    else
        mr_http_error_set(http_error, 503, "stopping", "the server is shutting down");
    return taken;
}

mr_server_load mr_engine_thread_load(mr_engine_thread *thread) {
    mr_server_load load = {0};
    pthread_mutex_lock(&thread->lock);
    load.tasks = thread->count ? malloc(thread->count * sizeof *load.tasks) : NULL;
    for (size_t i = 0; i < thread->count; i++) {
        const mr_task *t = thread->tasks[i];
        mr_task_status status = {t->number,      t->api,      t->phase, t->arrived, t->request.prompt_count,
                                 t->prompt_done, t->generated};
        ++*(status.phase == MR_PHASE_WAITING ? &load.waiting : &load.running);
        if (load.tasks)
            load.tasks[load.count++] = status;
    }
    pthread_mutex_unlock(&thread->lock);
    return load;
}

/* ---- Statistics ---- */

static void add_tokens(const mr_task *task, uint64_t *prefilled, uint64_t *generated) {
    *prefilled += task->progress.done - task->progress.reused;
    *generated += task->generated;
}

static moraine_stats stats_since_start(mr_engine_thread *e) {
    moraine_stats stats = *moraine_engine_stats(e->engine);
    stats.expert_hits += e->earlier.expert_hits;
    stats.expert_misses += e->earlier.expert_misses;
    stats.misses_on_cpu += e->earlier.misses_on_cpu;
    stats.expert_swaps += e->earlier.expert_swaps;
    stats.expert_file_reads += e->earlier.expert_file_reads;
    stats.peak_vram = MR_MAX(stats.peak_vram, e->earlier.peak_vram);
    return stats;
}

static void sample(mr_engine_thread *e) {
    const moraine_stats stats = stats_since_start(e);
    counts now = {mr_seconds(), e->prefilled, e->generated, stats.expert_hits, stats.expert_misses};
    for (size_t i = 0; i < e->active_count; i++)
        if (e->active[i])
            add_tokens(e->active[i], &now.prefilled, &now.generated);
    const counts *then = &e->samples[0];
    double seconds = now.time - then->time;
    mr_rates rates = {mr_per((double)(now.prefilled - then->prefilled), seconds),
                      mr_per((double)(now.generated - then->generated), seconds),
                      mr_hit_rate(now.hits - then->hits, now.misses - then->misses)};
    mr_monitor_sample(e->monitor, e->engine, &stats, rates, e->stale);
    e->samples[0] = e->samples[1];
    e->samples[1] = now;
    e->stale = false;
}

/* ---- Loading ---- */

static mr_server_command current_command(const mr_engine_thread *e) {
    return e->setup->command(e->setup->options.user);
}

static bool on_loading(void *user, const char *stage, uint64_t done, uint64_t total) {
    mr_engine_thread *e = user;
    const moraine_options *callers = &e->setup->options;
    if (e->unloaded) { /* the requests that wait for it are among those that draining finishes */
        mr_health_heartbeat(e->health);
        mr_monitor_loading(e->monitor, stage, done, total);
        const mr_server_command command = current_command(e);
        return command == MR_SERVER_SERVE || (command == MR_SERVER_DRAIN && e->active_count);
    }
    if (e->engine) /* a later stage must not make this thread wait for the terminal */
        return true;
    mr_monitor_loading(e->monitor, stage, done, total);
    return (!callers->progress || callers->progress(callers->user, stage, done, total)) &&
           current_command(e) == MR_SERVER_SERVE;
}

static bool keep_loading(void *user) {
    return current_command(user) == MR_SERVER_SERVE;
}

static void on_notice(void *user, const char *message) {
    mr_log_add(((mr_engine_thread *)user)->log, "%s", message);
}

static moraine_options engine_options(mr_engine_thread *e) {
    moraine_options options = e->setup->options;
    options.user = e;
    options.progress = on_loading;
    options.notice = on_notice;
    return options;
}

static void announce_ready(mr_engine_thread *e, const char *word) {
    const moraine_plan *plan = moraine_engine_plan(e->engine);
    mr_health_heartbeat(e->health);
    mr_monitor_ready(e->monitor, plan);
    e->idle_since = mr_seconds();
    mr_log_add(e->log, "%s after %.1f s: %s, a context of %u tokens, %u at once", word,
               moraine_engine_stats(e->engine)->load_seconds, plan->device ? plan->device : "CPU",
               plan->max_context, plan->batch);
}

static moraine_status load(mr_engine_thread *e, moraine_error *error) {
    const moraine_options options = engine_options(e);
    moraine_engine *engine = NULL;
    mr_work_begin((mr_supervisor){.user = e, .proceed = keep_loading});
    const moraine_status status = moraine_engine_open(e->setup->model, &options, &engine, error);
    mr_work_end();
    MR_TRY(status);
    e->engine = engine;
    const moraine_plan *plan = moraine_engine_plan(engine);
    size_t capacity = (size_t)plan->batch + e->setup->queue;
    mr_task **tasks = calloc(capacity, sizeof(mr_task *));
    e->active = calloc(capacity, sizeof(mr_task *));
    pthread_mutex_lock(&e->lock);
    e->tasks = tasks;
    e->capacity = capacity;
    e->open = tasks && e->active;
    pthread_mutex_unlock(&e->lock);
    if (!tasks || !e->active)
        return mr_fail_memory(error, "the queue");
    e->stale = true;
    sample(e);
    e->setup->reached(e->setup->options.user, MR_MILESTONE_READY);
    announce_ready(e, "ready");
    return MORAINE_OK;
}

/* ---- Health ---- */

static bool heartbeat(void *user) {
    mr_health_heartbeat(((mr_engine_thread *)user)->health);
    return true;
}

static void fail_fatally(mr_engine_thread *e, const moraine_error *error) {
    if (e->fatal.status != MORAINE_OK)
        return;
    e->fatal = *error;
    mr_health_set_failure(e->health, error);
    e->setup->reached(e->setup->options.user, MR_MILESTONE_FAILED);
}

static void check_files(mr_engine_thread *e) {
    moraine_error error;
    if (moraine_engine_check(e->engine, &error) != MORAINE_OK)
        fail_fatally(e, &error);
}

static void count_failure(mr_engine_thread *e, const moraine_error *error) {
    moraine_error fatal;
    mr_error_set(&fatal, error->status, "the %s keeps failing: %s",
                 error->status == MORAINE_ERROR_DEVICE ? "GPU" : "engine", error->message);
    mr_health_set_failure(e->health, error);
    if (++e->failures >= MAX_FAILURES)
        fail_fatally(e, &fatal);
}

static void note_success(mr_engine_thread *e) {
    if (e->suspect && e->fatal.status == MORAINE_OK)
        mr_health_set_failure(e->health, NULL);
    e->suspect = false;
    e->failures = 0;
}

static bool is_engine_failure(moraine_status status) {
    return status == MORAINE_ERROR_DEVICE || status == MORAINE_ERROR_IO || status == MORAINE_ERROR_FORMAT ||
           status == MORAINE_ERROR_MEMORY;
}

/* A load balancer sends nothing to a server that is not healthy, so an idle one finds out by itself whether
 * it can answer: it asks for one token. RAM may come back at any time, so a lack of it ends nothing. */
static void probe(mr_engine_thread *e) {
    const moraine_result *result = e->probe ? moraine_job_result(e->probe) : NULL;
    if (result) {
        if (result->finish != MORAINE_FINISH_ERROR)
            note_success(e);
        else if (result->error.status != MORAINE_ERROR_MEMORY)
            count_failure(e, &result->error);
        else
            mr_health_set_failure(e->health, &result->error);
        moraine_job_free(e->probe);
        e->probe = NULL;
    } else if (e->suspect && !e->probe && !e->active_count && mr_seconds() >= e->probe_at) {
        const moraine_request request = {.size = sizeof request,
                                         .prompt = &(moraine_token){0},
                                         .prompt_count = 1,
                                         .max_new = 1,
                                         .no_cache = true};
        moraine_error error;
        if (moraine_job_start(e->engine, &request, &e->probe, &error) != MORAINE_OK)
            mr_health_set_failure(e->health, &error);
        e->probe_at = mr_seconds() + PROBE_SECONDS;
    }
}

/* ---- Serving ---- */

/* Copies the list of tasks, after a short wait if there are none and `may_wait`. */
static void copy_tasks(mr_engine_thread *e, bool may_wait) {
    pthread_mutex_lock(&e->lock);
    if (!e->count && may_wait)
        mr_cond_wait_for(&e->arrival, &e->lock, IDLE_MILLISECONDS / 1e3);
    e->active_count = e->count;
    memcpy(e->active, e->tasks, e->count * sizeof(mr_task *));
    pthread_mutex_unlock(&e->lock);
}

static void retire(mr_engine_thread *e, size_t index, const moraine_result *result) {
    mr_task *task = e->active[index];
    e->active[index] = NULL;
    add_tokens(task, &e->prefilled, &e->generated);
    pthread_mutex_lock(&e->lock);
    size_t kept = 0;
    for (size_t i = 0; i < e->count; i++)
        if (e->tasks[i] != task)
            e->tasks[kept++] = e->tasks[i];
    e->count = kept;
    pthread_mutex_unlock(&e->lock);
    mr_masker_cancel(e->masker, task);
    mr_task_finish(task, result);
}

/* Starts the new tasks, and ends those that must not go on. */
static void admit(mr_engine_thread *e, bool stopping) {
    for (size_t i = 0; i < e->active_count; i++) {
        mr_task *task = e->active[i];
        bool ends = stopping || atomic_load(&task->abandoned);
        if (task->job && !ends)
            continue;
        moraine_result result = {.finish = MORAINE_FINISH_CANCELLED,
                                 .prompt_tokens = task->request.prompt_count};
        if (task->job) {
            moraine_job_cancel(task->job);
            result = *moraine_job_result(task->job);
        } else if (!ends) {
            if (mr_task_start(task, e->engine, &result.error) == MORAINE_OK)
                continue;
            result.finish = MORAINE_FINISH_ERROR;
        }
        if (stopping) {
            result.finish = MORAINE_FINISH_ERROR;
            mr_error_set(&result.error, MORAINE_CANCELLED, "the server was stopped before the answer's end");
            if (e->fatal.status != MORAINE_OK)
                result.error = e->fatal;
        }
        retire(e, i, &result);
    }
}

static void collect(mr_engine_thread *e) {
    moraine_error device_error = {0};
    for (size_t i = 0; i < e->active_count; i++) {
        if (!e->active[i])
            continue;
        const moraine_result *result = moraine_job_result(e->active[i]->job);
        if (!result) {
            mr_task_publish(e->active[i]);
            mr_masker_poll(e->masker, e->active[i]);
            continue;
        }
        if (result->finish != MORAINE_FINISH_ERROR && result->generated_tokens)
            note_success(e);
        e->suspect |= is_engine_failure(result->error.status);
        if (result->error.status == MORAINE_ERROR_DEVICE)
            device_error = result->error;
        retire(e, i, result);
    }
    if (device_error.status != MORAINE_OK && e->fatal.status == MORAINE_OK)
        count_failure(e, &device_error);
}

static void start_draining(mr_engine_thread *e) {
    pthread_mutex_lock(&e->lock);
    e->open = false;
    size_t count = e->count;
    pthread_mutex_unlock(&e->lock);
    e->stop_at = mr_seconds() + e->setup->drain_seconds;
    mr_monitor_draining(e->monitor);
    mr_log_add(e->log, "shutting down, with %zu running or waiting", count);
}

/* ---- Unloading and waking ---- */

static void unload(mr_engine_thread *e) {
    const double start = mr_seconds();
    moraine_job_free(e->probe);
    e->probe = NULL;
    note_success(e); /* whatever has failed is made anew */
    sample(e);
    e->earlier = stats_since_start(e);
    moraine_engine_unload(e->engine, NULL); /* it has no job, and the server makes no sequence */
    e->unloaded = true;
    mr_monitor_unloaded(e->monitor, e->engine);
    mr_log_add(e->log, "unloaded after %.1f s; the next request loads the model again", mr_seconds() - start);
}

/* If it fails, so do the tasks that wait for it. */
static moraine_status wake(mr_engine_thread *e, moraine_error *error) {
    const moraine_options options = engine_options(e);
    mr_monitor_waking(e->monitor);
    const moraine_status status = moraine_engine_wake(e->engine, &options, error);
    if (status == MORAINE_OK) {
        e->unloaded = false;
        e->wake_failed_at = 0;
        mr_health_set_failure(e->health, NULL);
        e->stale = true;
        sample(e);
        announce_ready(e, "loaded again");
        return MORAINE_OK;
    }
    mr_monitor_unloaded(e->monitor, e->engine);
    if (status == MORAINE_CANCELLED) {
        mr_error_set(error, status, "the server is shutting down");
    } else {
        e->wake_failed_at = mr_seconds();
        mr_health_set_failure(e->health, error);
    }
    for (size_t i = 0; i < e->active_count; i++)
        retire(e, i,
               &(moraine_result){.finish = MORAINE_FINISH_ERROR,
                                 .prompt_tokens = e->active[i]->request.prompt_count,
                                 .error = *error});
    e->active_count = 0;
    return status;
}

/* An order to unload waits until no task is left. */
static void load_or_unload(mr_engine_thread *e) {
    const mr_load_order order = e->stop_at ? (mr_load_order){0} : mr_load_orders_pending(e->orders);
    const bool unload_ordered = order.number && !order.load;
    const double limit = e->setup->idle_unload_seconds;
    if (order.load)
        e->idle_since = mr_seconds();
    mr_load_outcome outcome = {0};
    if (e->unloaded && (e->active_count || order.load))
        wake(e, &outcome.error);
    else if (!e->unloaded && !e->active_count && !e->stop_at &&
             (unload_ordered || (limit > 0 && mr_seconds() - e->idle_since >= limit)))
        unload(e);
    outcome.loaded = !e->unloaded;
    if (order.load || (unload_ordered && e->unloaded))
        mr_load_orders_answer(e->orders, order.number, &outcome);
}

static void watch_unloaded(mr_engine_thread *e) {
    if (e->wake_failed_at && mr_seconds() - e->wake_failed_at >= WAKE_FAILURE_SECONDS) {
        e->wake_failed_at = 0;
        mr_health_forget_failure(e->health);
    }
    const uint64_t retained = moraine_engine_stats(e->engine)->ram_retained;
    moraine_engine_step(e->engine); /* releases experts if RAM is short */
    if (moraine_engine_stats(e->engine)->ram_retained != retained)
        mr_monitor_unloaded(e->monitor, e->engine);
}

/* ---- The loop ---- */

static void serve(mr_engine_thread *e) {
    for (;;) {
        mr_health_heartbeat(e->health);
        check_files(e);
        mr_server_command command = e->fatal.status == MORAINE_OK ? current_command(e) : MR_SERVER_STOP;
        if (command != MR_SERVER_SERVE && !e->stop_at)
            start_draining(e);
        copy_tasks(e, !e->stop_at && !e->stale && !e->probe);
        const bool stopping = e->stop_at && (command == MR_SERVER_STOP || mr_seconds() >= e->stop_at);
        if (!stopping)
            load_or_unload(e);
        if (e->unloaded) {
            admit(e, stopping); /* it has tasks only if it is stopping */
            if (e->stop_at)
                return;
            watch_unloaded(e);
            continue;
        }
        if (e->active_count) {
            admit(e, stopping);
            moraine_engine_step(e->engine);
            collect(e);
            e->stale = true;
            e->idle_since = mr_seconds();
        } else if (e->stop_at) {
            return;
        } else {
            moraine_engine_step(e->engine); /* saves idle slots to the prefix cache, and watches the memory */
        }
        if (e->fatal.status == MORAINE_OK)
            probe(e);
        if ((e->stale && !e->active_count) || mr_seconds() - e->samples[1].time >= SAMPLE_SECONDS)
            sample(e);
    }
}

moraine_status mr_engine_thread_run(mr_engine_thread *thread, moraine_error *error) {
    moraine_status status = load(thread, error);
    mr_work_begin((mr_supervisor){.user = thread, .proceed = heartbeat});
    if (status == MORAINE_OK)
        serve(thread);
    mr_work_end();
    mr_load_outcome ended = {0};
    mr_error_set(&ended.error, MORAINE_CANCELLED, "the server is shutting down");
    mr_load_orders_answer(thread->orders, UINT64_MAX, &ended);
    moraine_job_free(thread->probe);
    moraine_engine_close(thread->engine);
    if (thread->fatal.status != MORAINE_OK)
        return mr_fail(error, thread->fatal.status, "%s", thread->fatal.message);
    return status == MORAINE_CANCELLED ? MORAINE_OK : status;
}
