/* The HTTP server, with the APIs of OpenAI, Anthropic and llama.cpp. docs/server.md describes its routes.
 *
 * Each connection has a thread (http.c). It parses a body into a query (api/query.h), applies the chat
 * template, compiles any grammar, and submits a task (task.h, generate.c). One thread owns the engine
 * (engine_thread.h) and never waits for a client or the log: it steps all jobs together, which is continuous
 * batching, and passes each task's output back. The connection's thread writes that as JSON or as server-sent
 * events (api/response.h). The thread that calls mr_server_run prints the log. */
#ifndef MR_SERVER_SERVER_H
#define MR_SERVER_SERVER_H

#include "server/api/defaults.h"

typedef struct mr_server mr_server;

typedef enum mr_server_command {
    MR_SERVER_SERVE,
    MR_SERVER_DRAIN, /* take no new work, and finish the present work */
    MR_SERVER_STOP,  /* end the present work with an error */
} mr_server_command;

typedef enum mr_milestone {
    MR_MILESTONE_READY,
    MR_MILESTONE_FAILED, /* fatally: the server is ending by itself */
    MR_MILESTONE_CLOSED, /* the engine has saved all, and only the last replies and the log are left */
} mr_milestone;

/* What it points to must outlive the server. */
typedef struct mr_server_setup {
    const moraine_model *model;
    moraine_options options; /* its `progress` runs on the engine's thread; `notice` prints the log */
    mr_server_command (*command)(void *user); /* polled by the engine's thread, with `options.user` */
    void (*reached)(void *user, mr_milestone milestone); /* on that thread too; it must not wait */
    void (*terminate)(
        void *user);           /* POST /shutdown, on any thread: `command` is to drain, or if it does, stop */
    double drain_seconds;      /* after these, draining becomes stopping */
    double keep_alive_seconds; /* the longest silence in a stream */
    double idle_unload_seconds; /* 0 for never */
    uint32_t queue;             /* max requests that wait for a slot */

    const char *host;
    uint16_t port;                            /* 0 takes a free one */
    const char *api_key;                      /* may be NULL */
    bool api_key_is_list;                     /* the keys are comma-separated, and any of them will do */
    bool open_to_all;                         /* no key is needed, wherever requests come from */
    const char *allowed_hosts, *cors_origins; /* comma-separated; may be NULL */

    const char *model_name;                /* NULL for the model's own */
    bool thinking;                         /* this and the rest are defaults for requests */
    mr_effort effort;                      /* when it thinks */
    uint32_t think_budget;                 /* in tokens; 0 for none */
    bool keep_reasoning, forget_reasoning; /* as in mr_chat */
    mr_sampling_overrides sampling;
    uint32_t max_new; /* also the cap on what a request asks for; 0 for no limit */
} mr_server_setup;

/* Starts to listen and to serve. The model is not loaded yet. */
moraine_status mr_server_open(const mr_server_setup *setup, mr_server **server, moraine_error *error);
/* As in "http://127.0.0.1:8080". */
const char *mr_server_url(const mr_server *server);
/* Loads the model, and serves until `command` says to end or the engine has failed fatally. */
moraine_status mr_server_run(mr_server *server, moraine_error *error);
/* Gives the last replies a moment to leave, then closes every connection. */
void mr_server_close(mr_server *server);

#endif
