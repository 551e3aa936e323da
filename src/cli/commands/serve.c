/* moraine serve: turns the settings into a server setup, and connects the server to signals and the log. */
#include "base/os_process.h"
#include "chat/template_version.h"
#include "cli/commands/handler.h"
#include "cli/io/console.h"
#include "cli/io/signals.h"
#include "cli/session/client.h"
#include "cli/session/session.h"
#include "server/server.h"

#include <math.h>
#include <pthread.h>

enum { DEFAULT_QUEUE = 32, DRAIN_SECONDS = 60, KEEP_ALIVE_SECONDS = 5 };

static mr_server_command order(void *user) {
    (void)user;
    return mr_must_stop_now() ? MR_SERVER_STOP : mr_terminated() ? MR_SERVER_DRAIN : MR_SERVER_SERVE;
}

static void terminate(void *user) {
    (void)user;
    mr_signals_terminate();
}

static void on_milestone(void *user, mr_milestone milestone) {
    (void)user;
    if (milestone == MR_MILESTONE_READY)
        mr_signals_serve(DRAIN_SECONDS);
    else
        mr_signals_end_soon(milestone == MR_MILESTONE_FAILED);
}

/* The progress of loading and the log come from two threads. */
static pthread_mutex_t console = PTHREAD_MUTEX_INITIALIZER;

static bool on_progress(void *user, const char *stage, uint64_t done, uint64_t total) {
    (void)user;
    pthread_mutex_lock(&console);
    mr_progress_show(stage, done, total);
    pthread_mutex_unlock(&console);
    return true;
}

static void on_line(void *user, const char *line) {
    (void)user;
    pthread_mutex_lock(&console);
    mr_console_note("moraine: %s", line);
    pthread_mutex_unlock(&console);
}

static double value_or_nan(mr_optional_float option) {
    return option.given ? option.value : NAN;
}

static mr_server_setup make_setup(const moraine_model *model, const mr_settings *settings) {
    moraine_options options = mr_session_options(settings);
    options.progress = on_progress;
    options.notice = on_line;
    return (mr_server_setup){
        .model = model,
        .options = options,
        .command = order,
        .terminate = terminate,
        .reached = on_milestone,
        .drain_seconds = DRAIN_SECONDS,
        .keep_alive_seconds = KEEP_ALIVE_SECONDS,
        .idle_unload_seconds = (double)settings->idle_unload.value,
        .queue = settings->queue.given ? (uint32_t)settings->queue.value : DEFAULT_QUEUE,
        .host = settings->host ? settings->host : MR_DEFAULT_HOST,
        .port = settings->port.given ? (uint16_t)settings->port.value : MR_DEFAULT_PORT,
        .api_key = settings->no_api_key ? NULL : settings->api_key,
        .api_key_is_list = settings->api_key_is_list,
        .open_to_all = settings->no_api_key,
        .allowed_hosts = settings->allowed_hosts,
        .cors_origins = settings->cors_origins,
        .model_name = settings->model_name,
        .thinking = !settings->think.given || settings->think.value,
        .effort = settings->effort,
        .keep_reasoning = settings->preserve_thinking.value,
        .forget_reasoning = settings->preserve_thinking.given && !settings->preserve_thinking.value,
        .think_budget = (uint32_t)settings->think_budget.value,
        .sampling = {.temperature = value_or_nan(settings->temperature),
                     .top_k = settings->top_k.given ? (double)settings->top_k.value : NAN,
                     .top_p = value_or_nan(settings->top_p),
                     .min_p = value_or_nan(settings->min_p),
                     .presence_penalty = value_or_nan(settings->presence_penalty),
                     .frequency_penalty = value_or_nan(settings->frequency_penalty),
                     .repetition_penalty = value_or_nan(settings->repetition_penalty)},
        .max_new = (uint32_t)settings->max_new.value,
    };
}

static moraine_status run(const moraine_model *model, const mr_settings *settings, moraine_error *error) {
    mr_server_setup setup = make_setup(model, settings);
    mr_server *server = NULL;
    mr_signals_catch();
    mr_signals_serve(0);
    mr_process_allow_many_files(); /* a request takes two descriptors, and the usual limit is 1,024 */
    MR_TRY(mr_server_open(&setup, &server, error));
    mr_console_note("moraine: listening on %s", mr_server_url(server));
    if (mr_template_warning(model))
        on_line(NULL, mr_template_warning(model));
    moraine_status status = mr_server_run(server, error);
    mr_server_close(server);
    return status;
}

const mr_handler mr_serve_handler = {.run = run};
