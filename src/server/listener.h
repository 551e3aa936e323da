/* The listening socket, and the thread that accepts connections as there is room for them. */
#ifndef MR_SERVER_LISTENER_H
#define MR_SERVER_LISTENER_H

#include "base/socket.h"
#include "server/connections.h"
#include "server/server.h"

/* Set the first four, and the rest to zeros. */
typedef struct mr_acceptor {
    int listener;
    mr_connections *connections;
    /* Takes over the socket, and returns whether it is about to be added to the connections. */
    bool (*adopt)(void *user, int socket, const mr_socket_address *peer);
    void *user;
    pthread_t thread;
    atomic_bool stopping;
} mr_acceptor;

/* Checks the access settings against the address first. Writes the server's URL. */
moraine_status mr_listen(const mr_server_setup *setup, int *listener, char *url, size_t url_size,
                         moraine_error *error);
/* How many connections can be open, with so many requests in the queue. */
size_t mr_max_connections(uint32_t queue);
bool mr_acceptor_start(mr_acceptor *acceptor);
/* Leaves the listener to be closed. */
void mr_acceptor_stop(mr_acceptor *acceptor);
/* Reads and drops what a refused client is still sending, for a moment. Closing the socket at once would
 * reset it, and the client would never see why it was refused. */
void mr_linger(int socket);

#endif
