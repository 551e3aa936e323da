/* The routes that control the server: /load, /unload and /shutdown. */
#include "base/socket.h"
#include "server/internal.h"

#include <stdlib.h>

#define POLL_SECONDS 0.2 /* for a client that has gone */

/* The order stands even if its client goes. While it waits, the connection counts as one in preparation, so
 * that it can be evicted. */
static void order(mr_http_request *request, bool load) {
    mr_server_status snapshot;
    if (!mr_require_loaded(request, &snapshot))
        return;
    mr_load_orders *orders = &request->server->orders;
    const mr_load_order placed = mr_load_orders_place(orders, load);
    mr_load_outcome outcome;
    for (;;) {
        mr_supervision_yield(request->supervision);
        if (mr_load_orders_wait(orders, placed, POLL_SECONDS, &outcome))
            break;
        if (!mr_supervision_is_wanted(request->supervision))
            return;
    }
    if (outcome.error.status == MORAINE_CANCELLED || (load && outcome.error.status != MORAINE_OK))
        mr_http_error_check(&request->error, outcome.error.status, &outcome.error);
    else if (outcome.loaded != load)
        mr_http_error_set(&request->error, 409, "superseded", "a later POST /%s has taken this one's place",
                          load ? "unload" : "load");
    else
        MR_PUT(&request->out, "{'state':?}", load ? "ready" : "unloaded");
}

void mr_handle_load(mr_http_request *request) {
    order(request, true);
}

void mr_handle_unload(mr_http_request *request) {
    order(request, false);
}

void mr_handle_shutdown(mr_http_request *request) {
    mr_server *server = request->server;
    if (!server->setup.api_key && !mr_socket_peer_is_local(request->socket)) {
        mr_http_error_set(&request->error, 403, "not_local",
                          "a server without an --api-key can be stopped only from its own machine");
        return;
    }
    const mr_server_load load = mr_engine_thread_load(server->engine_thread);
    free(load.tasks);
    mr_monitor_draining(&server->monitor);
    server->setup.terminate(server->setup.options.user);
    MR_PUT(&request->out, "{'status':'draining','requests':?}", load.running + load.waiting);
}
