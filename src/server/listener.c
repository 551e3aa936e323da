#include "server/listener.h"

#include "base/os.h"
#include "server/access.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

#define LINGER_SECONDS 5.0

static bool is_loopback(const struct addrinfo *address) {
    if (address->ai_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address->ai_addr)->sin6_addr);
    return ntohl(((const struct sockaddr_in *)address->ai_addr)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}

static moraine_status open_socket(const mr_server_setup *setup, const struct addrinfo *address, int *listener,
                                  moraine_error *error) {
    MR_TRY(mr_access_check_setup(setup, is_loopback(address), error));
    int on = 1, made = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (made >= 0 && setsockopt(made, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
        setsockopt(made, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0 &&
        bind(made, address->ai_addr, address->ai_addrlen) == 0 && listen(made, SOMAXCONN) == 0) {
        *listener = made;
        return MORAINE_OK;
    }
    int cause = errno;
    if (made >= 0)
        close(made);
    return mr_fail(error, MORAINE_ERROR_IO, "cannot listen on port %u of %s (%s): choose another %s",
                   setup->port, setup->host, strerror(cause),
                   cause == EADDRINUSE || cause == EACCES ? "--port" : "--host");
}

moraine_status mr_listen(const mr_server_setup *setup, int *listener, char *url, size_t url_size,
                         moraine_error *error) {
    char host[80] = "", port[8];
    snprintf(port, sizeof port, "%u", setup->port);
    struct addrinfo *found = NULL, hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int failure = getaddrinfo(setup->host, port, &hints, &found);
    if (failure || !found)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "cannot listen on '%s' (%s): give --host an address",
                       setup->host, gai_strerror(failure));
    const struct addrinfo *chosen = found;
    for (const struct addrinfo *a = found; a && chosen->ai_family != AF_INET; a = a->ai_next)
        if (a->ai_family == AF_INET) /* every client tries that, and not all try IPv6 */
            chosen = a;
    moraine_status status = open_socket(setup, chosen, listener, error);
    bool bracketed = chosen->ai_family == AF_INET6;
    freeaddrinfo(found);
    MR_TRY(status);

    struct sockaddr_storage bound;
    socklen_t size = sizeof bound;
    if (getsockname(*listener, (struct sockaddr *)&bound, &size) == 0)
        getnameinfo((struct sockaddr *)&bound, size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(url, url_size, bracketed ? "http://[%s]:%s" : "http://%s:%s", host, port);
    return MORAINE_OK;
}

void mr_linger(int socket) {
    char waste[1 << 16];
    struct pollfd watched = {.fd = socket, .events = POLLIN};
    for (double until = mr_seconds() + LINGER_SECONDS; mr_seconds() < until;)
        if (poll(&watched, 1, 1000) <= 0 || recv(socket, waste, sizeof waste, MSG_DONTWAIT) <= 0)
            return;
}
