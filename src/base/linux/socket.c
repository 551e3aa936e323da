/* Sockets and wakeups on Linux. */
#include "base/socket.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

const char *mr_socket_listen(const mr_socket_address *address, int *listener, bool *port_at_fault) {
    struct sockaddr_storage where;
    memcpy(&where, address->bytes, sizeof where);
    int on = 1, made = socket(where.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (made >= 0 && setsockopt(made, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
        setsockopt(made, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0 &&
        bind(made, (const struct sockaddr *)&where, address->size) == 0 && listen(made, SOMAXCONN) == 0) {
        *listener = made;
        return NULL;
    }
    int cause = errno;
    if (made >= 0)
        close(made);
    *port_at_fault = cause == EADDRINUSE || cause == EACCES;
    return strerror(cause);
}

int mr_socket_accept(int listener, mr_socket_address *peer, const char **shortage) {
    struct sockaddr_storage where;
    socklen_t size = sizeof where;
    const int made = accept4(listener, (struct sockaddr *)&where, &size, SOCK_CLOEXEC | SOCK_NONBLOCK);
    const bool is_short =
        made < 0 && (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM);
    *shortage = is_short ? strerror(errno) : NULL;
    peer->size = made < 0 ? 0 : size;
    memcpy(peer->bytes, &where, peer->size);
    return made;
}

bool mr_socket_has_input(int socket, int milliseconds) {
    return poll(&(struct pollfd){.fd = socket, .events = POLLIN}, 1, milliseconds) > 0;
}

bool mr_socket_has_closed(int socket) {
    return poll(&(struct pollfd){.fd = socket, .events = POLLRDHUP}, 1, 0) > 0;
}

void mr_socket_shut(int socket) {
    shutdown(socket, SHUT_RDWR);
}

bool mr_socket_skip(int socket) {
    char waste[1 << 16];
    return mr_socket_has_input(socket, 1000) && recv(socket, waste, sizeof waste, MSG_DONTWAIT) > 0;
}

void mr_socket_close(int socket) {
    close(socket);
}

int mr_wakeup_open(void) {
    return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
}

void mr_wakeup_close(int wakeup) {
    close(wakeup);
}

void mr_wakeup_signal(int wakeup) {
    eventfd_write(wakeup, 1);
}

bool mr_wakeup_wait(int wakeup, int socket, int milliseconds) {
    struct pollfd watched[] = {{.fd = socket, .events = POLLRDHUP}, {.fd = wakeup, .events = POLLIN}};
    poll(watched, 2, milliseconds);
    eventfd_t signals;
    if (watched[1].revents)
        eventfd_read(wakeup, &signals);
    return !watched[0].revents;
}
