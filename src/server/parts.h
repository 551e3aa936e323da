/* The server's parts, as its own files see them. */
#ifndef MR_SERVER_PARTS_H
#define MR_SERVER_PARTS_H

#include "server/response.h"
#include "server/scheduler.h"
#include "server/supervision.h"

struct mr_server {
    mr_server_setup setup; /* with `model_name` filled in */
    char url[128];
    int64_t created;
    uint64_t secret;           /* ids and seeds are drawn from it */
    _Atomic uint64_t requests; /* that have been numbered */
    mr_connections connections;
    mr_slices slices;
    mr_health health;
    mr_log log;
    mr_monitor monitor;
    mr_scheduler *scheduler;
    mr_lexicon *lexicon;
    mr_recall *recall;
    struct mr_http *http;
};

typedef struct mr_exchange mr_exchange;

/* One HTTP request, and the reply that its handler leaves. */
typedef struct mr_visit {
    mr_server *server;
    const mr_dialect *dialect;
    int socket;
    mr_text body;
    const char *accept; /* never NULL */
    mr_supervision *supervision;

    mr_fault fault;           /* if set, the reply is that error */
    mr_exchange *stream;      /* else if set, its events; the visit's owner frees it */
    mr_buffer out;            /* else this */
    unsigned status;          /* 0 for 200 */
    const char *content_type; /* NULL for JSON */
    bool answered;            /* it had a job, and so has its line in the log */
} mr_visit;

typedef void mr_handler(mr_visit *visit);

/* ---- routes.c ---- */

typedef struct mr_route {
    const char *method, *path; /* without /v1; a last * stands for anything */
    mr_handler *handler;
    const mr_dialect *dialect; /* NULL unless it reads a query */
    bool needs_no_key;
} mr_route;

/* NULL if no route has this path. */
const mr_route *mr_route_find(const char *path);

/* ---- exchange.c ---- */

mr_handler mr_handle_answer;
/* Waits for more of a stream and appends it. Returns false if that is the last, or the client has gone. */
bool mr_exchange_next(mr_exchange *exchange, mr_buffer *out);
/* Cancels its work first. */
void mr_exchange_free(mr_exchange *exchange);
/* Sets the fault, unless the model has loaded. */
bool mr_visit_view(mr_visit *visit, mr_view *view);

/* ---- about.c, tokens.c, status.c and metrics.c ---- */

mr_handler mr_handle_health, mr_handle_models, mr_handle_model, mr_handle_props, mr_handle_slots;
mr_handler mr_handle_tokenize, mr_handle_detokenize, mr_handle_template, mr_handle_count;
mr_handler mr_handle_status, mr_handle_experts;
mr_handler mr_handle_metrics, mr_handle_llama_metrics;

/* The member `loading`, after a comma. */
void mr_put_loading(const mr_view *view, mr_buffer *out);

#endif
