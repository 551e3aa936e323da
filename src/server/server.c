/* Creating the server's parts, starting the engine's thread, and shutting both down. */
#include "base/numbers.h"
#include "base/os_process.h"
#include "base/thread_pool.h"
#include "server/http.h"
#include "server/internal.h"
#include "server/listener.h"

#include <errno.h>
#include <stdlib.h>
#include <time.h>

enum { CORES_PER_SLOT = 4 }; /* one request is prepared at a time for so many */

static moraine_status assemble(mr_server *server, moraine_error *error) {
    const mr_server_setup *setup = &server->setup;
    MR_TRY(mr_monitor_init(&server->monitor, setup->model, error));
    if (!mr_entropy(&server->secret, sizeof server->secret))
        return mr_fail(error, MORAINE_ERROR_IO, "the system gives no random numbers: %s", strerror(errno));
    MR_TRY(mr_engine_thread_new(setup, &server->monitor, &server->health, &server->orders, &server->log,
                                &server->engine_thread, error));
    MR_TRY(mr_token_memo_new(MR_TOKEN_MEMO_BYTES, &server->memo, error));
    int listener = -1;
    MR_TRY(mr_listen(setup, &listener, server->url, sizeof server->url, error));
    return mr_http_start(server, listener, &server->http, error);
}

moraine_status mr_server_open(const mr_server_setup *setup, mr_server **server, moraine_error *error) {
    mr_server *made = calloc(1, sizeof *made);
    if (!made)
        return mr_fail_memory(error, "the server");
    made->setup = *setup;
    if (!setup->model_name)
        made->setup.model_name = moraine_model_describe(setup->model)->name;
    made->defaults = (mr_api_defaults){.model = setup->model,
                                       .model_name = made->setup.model_name,
                                       .thinking = setup->thinking,
                                       .effort = setup->effort,
                                       .keep_reasoning = setup->keep_reasoning,
                                       .forget_reasoning = setup->forget_reasoning,
                                       .think_budget = setup->think_budget,
                                       .sampling = setup->sampling,
                                       .max_new = setup->max_new};
    made->created = time(NULL);
    mr_log_init(&made->log);
    mr_connections_init(&made->connections, mr_max_connections(setup->queue), &made->log);
    mr_slices_init(&made->slices, MR_MAX(mr_thread_pool_default_threads() / CORES_PER_SLOT, 1U));
    mr_health_init(&made->health, &made->log);
    mr_load_orders_init(&made->orders);
    moraine_status status = assemble(made, error);
    if (status == MORAINE_OK)
        *server = made;
    else
        mr_server_close(made);
    return status;
}

const char *mr_server_url(const mr_server *server) {
    return server->url;
}

typedef struct run {
    mr_server *server;
    moraine_status status;
    moraine_error *error;
} run;

static void *run_engine_thread(void *argument) {
    run *r = argument;
    r->status = mr_engine_thread_run(r->server->engine_thread, r->error);
    mr_log_end(&r->server->log);
    r->server->setup.reached(r->server->setup.options.user,
                             r->status == MORAINE_OK ? MR_MILESTONE_CLOSED : MR_MILESTONE_FAILED);
    return NULL;
}

static void print_log(mr_server *server) {
    mr_log_print(&server->log, server->setup.options.notice, server->setup.options.user);
}

moraine_status mr_server_run(mr_server *server, moraine_error *error) {
    MR_TRY(mr_vocab_trie_new(server->setup.model, &server->vocab, error));
    run r = {server, MORAINE_OK, error};
    pthread_t thread;
    int failure = pthread_create(&thread, NULL, run_engine_thread, &r);
    if (failure)
        return mr_fail(error, MORAINE_ERROR_MEMORY,
                       "cannot start the engine's thread (%s): close other programs", strerror(failure));
    print_log(server);
    pthread_join(thread, NULL);
    return r.status;
}

void mr_server_close(mr_server *server) {
    if (!server)
        return;
    mr_http_stop(server->http);
    mr_log_end(&server->log);
    print_log(server);
    mr_vocab_trie_free(server->vocab);
    mr_token_memo_free(server->memo);
    mr_engine_thread_free(server->engine_thread);
    mr_monitor_free(&server->monitor);
    mr_load_orders_free(&server->orders);
    mr_health_free(&server->health);
    mr_slices_free(&server->slices);
    mr_connections_free(&server->connections);
    mr_log_free(&server->log);
    free(server);
}
