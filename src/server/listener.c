/* Binding the socket, and the accept loop. */
#include "server/listener.h"

#include "base/numbers.h"
#include "base/os.h"
#include "base/os_system.h"
#include "base/socket.h"
#include "server/access.h"

#include <stdio.h>

#define LINGER_SECONDS 5.0

enum {
    SPARE_CONNECTIONS = 256, /* beyond one for each place in the queue */
    ENGINE_DESCRIPTORS = 256,
    POLL_MILLISECONDS = 200,
};

moraine_status mr_listen(const mr_server_setup *setup, int *listener, char *url, size_t url_size,
                         moraine_error *error) {
    mr_socket_address address;
    const char *failure = mr_address_find(setup->host, setup->port, &address);
    if (failure)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "cannot listen on '%s' (%s): give --host an address",
                       setup->host, failure);
    MR_TRY(mr_access_check_setup(setup, mr_address_is_loopback(&address), error));
    bool port_failed = false;
    if ((failure = mr_socket_listen(&address, listener, &port_failed)))
        return mr_fail(error, MORAINE_ERROR_IO, "cannot listen on port %u of %s (%s): choose another %s",
                       setup->port, setup->host, failure, port_failed ? "--port" : "--host");
    char name[96];
    mr_socket_name(*listener, name, sizeof name);
    snprintf(url, url_size, "http://%s", name);
    return MORAINE_OK;
}

/* A request takes two descriptors: its socket and its wake-up. */
size_t mr_max_connections(uint32_t queue) {
    const uint64_t files = mr_system_describe().file_limit, wanted = (uint64_t)queue + SPARE_CONNECTIONS;
    return files ? MR_MIN(wanted, (files - MR_MIN(files / 2, (uint64_t)ENGINE_DESCRIPTORS)) / 2) : wanted;
}

/* The HTTP library could accept connections itself. But at its limit it closes new ones, and without file
 * descriptors it spins. Here they wait in the system's backlog until another has been evicted. */
static void *accept_connections(void *argument) {
    mr_acceptor *a = argument;
    for (uint64_t added = 0; !a->stopping;) {
        if (!mr_socket_has_input(a->listener, POLL_MILLISECONDS) || a->stopping ||
            !mr_connections_make_room(a->connections))
            continue;
        mr_socket_address peer;
        const char *shortage;
        const int socket = mr_socket_accept(a->listener, &peer, &shortage);
        if (shortage)
            mr_connections_free_descriptor(a->connections, shortage);
        else if (socket >= 0 && a->adopt(a->user, socket, &peer))
            added = mr_connections_added(a->connections, added + 1);
    }
    return NULL;
}

bool mr_acceptor_start(mr_acceptor *acceptor) {
    return pthread_create(&acceptor->thread, NULL, accept_connections, acceptor) == 0;
}

void mr_acceptor_stop(mr_acceptor *acceptor) {
    acceptor->stopping = true;
    mr_socket_shut(acceptor->listener);
    pthread_join(acceptor->thread, NULL);
}

void mr_linger(int socket) {
    const double until = mr_seconds() + LINGER_SECONDS;
    while (mr_socket_skip(socket) && mr_seconds() < until)
        continue;
}
