#include "server/listener.h"

#include "base/os.h"
#include "base/socket.h"
#include "server/access.h"

#include <stdio.h>

#define LINGER_SECONDS 5.0

moraine_status mr_listen(const mr_server_setup *setup, int *listener, char *url, size_t url_size,
                         moraine_error *error) {
    mr_address address;
    const char *failure = mr_address_find(setup->host, setup->port, &address);
    if (failure)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "cannot listen on '%s' (%s): give --host an address",
                       setup->host, failure);
    MR_TRY(mr_access_check_setup(setup, mr_address_is_loopback(&address), error));
    bool port_at_fault = false;
    if ((failure = mr_socket_listen(&address, listener, &port_at_fault)))
        return mr_fail(error, MORAINE_ERROR_IO, "cannot listen on port %u of %s (%s): choose another %s",
                       setup->port, setup->host, failure, port_at_fault ? "--port" : "--host");
    char name[96];
    mr_socket_name(*listener, name, sizeof name);
    snprintf(url, url_size, "http://%s", name);
    return MORAINE_OK;
}

void mr_linger(int socket) {
    const double until = mr_seconds() + LINGER_SECONDS;
    while (mr_socket_skip(socket) && mr_seconds() < until)
        continue;
}
