/* The socket that the server listens on. */
#ifndef MR_SERVER_LISTENER_H
#define MR_SERVER_LISTENER_H

#include "server/server.h"

/* Checks the access settings against the address first. Writes the server's URL. */
moraine_status mr_listen(const mr_server_setup *setup, int *listener, char *url, size_t url_size,
                         moraine_error *error);
/* Reads and drops what a refused client is still sending, for a moment. Closing the socket at once would
 * reset it, and the client would never see why it was refused. */
void mr_linger(int socket);

#endif
