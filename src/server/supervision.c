/* The supervisor's callbacks, for preparing a request and for writing its response. */
#include "server/supervision.h"

#include "base/numbers.h"
#include "base/os.h"
#include "base/os_process.h"
#include "base/socket.h"
#include "base/work.h"
#include "server/request_memory.h"

#define RAM_TIMEOUT_SECONDS 10.0
#define RAM_RETRY_SECONDS 0.02
#define WORTH_TRIMMING (32 * MR_MIB)

bool mr_supervision_is_wanted(mr_supervision *supervision) {
    mr_supervision *s = supervision;
    if (mr_socket_has_closed(s->connection->socket))
        mr_http_error_disconnected(&s->http_error);
    else if (s->connection->evicted)
        mr_http_error_set(&s->http_error, 429, "bodies_too_large",
                          "too many large requests at once, and this one gave way: try again shortly");
    return !s->http_error.status;
}

/* ---- RAM ---- */

bool mr_supervision_reserve(mr_supervision *supervision, size_t bytes) {
    mr_supervision *s = supervision;
    mr_grant grant = mr_request_memory_reserve(s->connections, s->connection, s->bytes + bytes, true);
    for (double until = 0; grant == MR_GRANT_LATER;) {
        until = until ? until : mr_seconds() + RAM_TIMEOUT_SECONDS;
        mr_slices_leave(s->slices, &s->runner);
        mr_sleep(RAM_RETRY_SECONDS);
        const bool can_wait = mr_supervision_is_wanted(s) && mr_seconds() < until;
        grant = mr_request_memory_reserve(s->connections, s->connection, s->bytes + bytes, can_wait);
    }
    if (grant == MR_GRANT_GIVEN)
        s->bytes += bytes;
    else
        mr_http_error_set(&s->http_error, 429, "bodies_too_large",
                          "too many large requests at once: try again shortly");
    return !s->http_error.status;
}

static void release(void *user, size_t bytes) {
    mr_supervision *s = user;
    bytes = MR_MIN(bytes, s->bytes);
    s->bytes -= bytes;
    s->freed = MR_MAX(s->freed, bytes);
    mr_request_memory_release(s->connections, s->connection, s->bytes);
}

void mr_supervision_keep(mr_supervision *supervision, size_t bytes) {
    mr_supervision *s = supervision;
    const size_t freed = s->bytes - MR_MIN(bytes, s->bytes);
    if (s->freed + freed >= WORTH_TRIMMING) /* or each thread's heap would keep the most that it ever held */
        mr_process_trim_heap();
    release(s, freed);
    s->freed = 0;
}

static bool reserve(void *user, size_t bytes) {
    return mr_supervision_reserve(user, bytes);
}

/* ---- Time ---- */

static bool proceed_preparing(void *user) {
    mr_supervision *s = user;
    while (mr_supervision_is_wanted(s))
        if (mr_slices_ask(s->slices, &s->runner))
            return true;
    return false;
}

static bool proceed_generating(void *user) {
    mr_supervision *s = user;
    while (!mr_slices_ask(s->slices, &s->runner))
        continue;
    return true;
}

void mr_supervision_prepare(mr_supervision *supervision) {
    mr_connections_set_activity(supervision->connections, supervision->connection, MR_ACTIVITY_PREPARING);
    mr_work_begin((mr_supervisor){supervision, proceed_preparing, reserve, release});
}

bool mr_supervision_generate(mr_supervision *supervision) {
    if (!mr_work_end())
        return false;
    mr_connections_set_activity(supervision->connections, supervision->connection, MR_ACTIVITY_GENERATING);
    mr_work_begin((mr_supervisor){.user = supervision, .proceed = proceed_generating});
    return true;
}

void mr_supervision_yield(mr_supervision *supervision) {
    mr_slices_leave(supervision->slices, &supervision->runner);
    supervision->runner = (mr_runner){0}; /* each write is a piece of work of its own */
}

void mr_supervision_end(mr_supervision *supervision) {
    mr_work_end();
    mr_supervision_yield(supervision);
    mr_connections_set_activity(supervision->connections, supervision->connection, MR_ACTIVITY_TRANSFERRING);
}
