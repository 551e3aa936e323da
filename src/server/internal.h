/* What the server's own files share: the server, an HTTP request, the routes and their handlers. */
#ifndef MR_SERVER_INTERNAL_H
#define MR_SERVER_INTERNAL_H

#include "server/api/response.h"
#include "server/engine_thread.h"
#include "server/supervision.h"

struct mr_server {
    mr_server_setup setup;    /* with `model_name` filled in */
    mr_api_defaults defaults; /* from the setup */
    char url[128];
    int64_t created;
    uint64_t secret;           /* ids and seeds are drawn from it */
    _Atomic uint64_t requests; /* that have been numbered */
    mr_connections connections;
    mr_slices slices;
    mr_health health;
    mr_log log;
    mr_monitor monitor;
    mr_load_orders orders;
    mr_engine_thread *engine_thread;
    mr_vocab_trie *vocab;
    mr_token_memo *memo;
    struct mr_http *http;
};

typedef struct mr_generation mr_generation;

/* One HTTP request, and the reply that its handler leaves. */
typedef struct mr_http_request {
    mr_server *server;
    const mr_api *api;
    int socket;
    mr_text body;
    const char *accept; /* never NULL */
    mr_supervision *supervision;

    mr_http_error error;      /* if set, the reply is that error */
    mr_generation *stream;    /* else if set, its events; http.c frees it */
    mr_buffer out;            /* else this */
    unsigned status;          /* 0 for 200 */
    const char *content_type; /* NULL for JSON */
    bool generated;           /* it had a job, and so has its line in the log */
} mr_http_request;

typedef void mr_handler(mr_http_request *request);

/* ---- routes.c ---- */

typedef struct mr_route {
    const char *method, *path; /* without /v1; a last * stands for anything */
    mr_handler *handler;
    const mr_api *api; /* NULL unless it reads a query */
    bool needs_no_key;
    bool controls; /* it changes what the server holds, or ends it */
} mr_route;

/* NULL if no route has this path. */
const mr_route *mr_route_find(const char *path);

/* ---- generate.c ---- */

mr_handler mr_handle_generate;
/* Waits for more of a stream and appends it. Returns false if that is the last, or the client has gone. */
bool mr_generation_next(mr_generation *generation, mr_buffer *out);
/* Cancels its work first. */
void mr_generation_free(mr_generation *generation);
/* Copies the monitor's status. Until the model has loaded, it sets a 503 error and returns false. */
bool mr_require_loaded(mr_http_request *request, mr_server_status *snapshot);

/* ---- about.c, tokens.c, status.c and metrics.c ---- */

mr_handler mr_handle_health, mr_handle_models, mr_handle_model, mr_handle_props, mr_handle_slots;
mr_handler mr_handle_tokenize, mr_handle_detokenize, mr_handle_template, mr_handle_count;
mr_handler mr_handle_status, mr_handle_experts;
mr_handler mr_handle_metrics, mr_handle_llama_metrics;

/* ---- control.c ---- */

mr_handler mr_handle_load, mr_handle_unload, mr_handle_shutdown;

/* The member `loading`, after a comma. */
void mr_put_loading(const mr_server_status *snapshot, mr_buffer *out);

#endif
