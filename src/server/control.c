/* The routes that control the server: /shutdown. */
#include "base/socket.h"
#include "server/internal.h"

#include <stdlib.h>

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
