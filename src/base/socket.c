/* The part that both systems have from BSD. The rest is in their own socket.c. */
#include "base/socket.h"

#ifdef _WIN32
#include "base/windows/sockets.h"
#else
#include "base/linux/sockets.h"
#endif

#include <stdio.h>
#include <string.h>

typedef union any_address {
    struct sockaddr any;
    struct sockaddr_in four;
    struct sockaddr_in6 six;
} any_address;

static mr_socket_address address_of(const void *bytes, size_t size) {
    mr_socket_address address = {.size = (uint32_t)size};
    memcpy(address.bytes, bytes, size);
    return address;
}

const char *mr_address_find(const char *host, uint16_t port, mr_socket_address *address) {
    char service[8];
    snprintf(service, sizeof service, "%u", port);
    struct addrinfo *found = NULL, hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    mr_sockets_start();
    int failure = getaddrinfo(host, service, &hints, &found);
    if (failure || !found)
        return mr_sockets_explain_lookup(failure);
    const struct addrinfo *chosen = found;
    for (const struct addrinfo *a = found; a && chosen->ai_family != AF_INET; a = a->ai_next)
        if (a->ai_family == AF_INET) /* every client tries that, and not all try IPv6 */
            chosen = a;
    *address = address_of(chosen->ai_addr, chosen->ai_addrlen);
    freeaddrinfo(found);
    return NULL;
}

bool mr_address_parse(const char *text, bool version_6, mr_socket_address *address) {
    struct sockaddr_in four = {.sin_family = AF_INET};
    struct sockaddr_in6 six = {.sin6_family = AF_INET6};
    if ((version_6 ? inet_pton(AF_INET6, text, &six.sin6_addr) : inet_pton(AF_INET, text, &four.sin_addr)) !=
        1)
        return false;
    *address = version_6 ? address_of(&six, sizeof six) : address_of(&four, sizeof four);
    return true;
}

bool mr_address_is_loopback(const mr_socket_address *address) {
    any_address a;
    memcpy(&a, address->bytes, sizeof a);
    if (a.any.sa_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&a.six.sin6_addr);
    return ntohl(a.four.sin_addr.s_addr) >> 24 == 127;
}

void mr_socket_name(int socket, char *name, size_t size) {
    any_address bound = {0};
    socklen_t length = sizeof bound;
    char host[80] = "", port[8] = "";
    if (getsockname(socket, &bound.any, &length) == 0)
        getnameinfo(&bound.any, length, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(name, size, bound.any.sa_family == AF_INET6 ? "[%s]:%s" : "%s:%s", host, port);
}

bool mr_socket_peer_is_local(int socket) {
    any_address own = {0}, peer = {0};
    socklen_t own_length = sizeof own, peer_length = sizeof peer;
    if (getsockname(socket, &own.any, &own_length) || getpeername(socket, &peer.any, &peer_length))
        return false;
    const mr_socket_address address = address_of(&peer, sizeof peer);
    return mr_address_is_loopback(&address) ||
           (peer.any.sa_family == AF_INET6
                ? !memcmp(&own.six.sin6_addr, &peer.six.sin6_addr, sizeof peer.six.sin6_addr)
                : own.four.sin_addr.s_addr == peer.four.sin_addr.s_addr);
}
