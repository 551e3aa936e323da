/* What a server needs of sockets beyond its HTTP library. */
#ifndef MR_BASE_SOCKET_H
#define MR_BASE_SOCKET_H

#include "base/error.h"

/* An address and a port, in the system's form. */
typedef struct mr_socket_address {
    uint64_t bytes[16];
    uint32_t size;
} mr_socket_address;

/* Looks `host` up, and prefers IPv4. Returns NULL, or else why it failed. */
const char *mr_address_find(const char *host, uint16_t port, mr_socket_address *address);
/* False unless `text` is an address in numbers. Never asks the network. */
bool mr_address_parse(const char *text, bool version_6, mr_socket_address *address);
bool mr_address_is_loopback(const mr_socket_address *address);

/* Returns NULL, or else why it failed. `*port_at_fault` tells whether another port might do. */
const char *mr_socket_listen(const mr_socket_address *address, int *listener, bool *port_at_fault);
/* As in 127.0.0.1:8080 or [::1]:8080. */
void mr_socket_name(int socket, char *name, size_t size);
/* Whether the other end of a connection is on this machine. */
bool mr_socket_peer_is_local(int socket);
/* -1 if no connection waits, or it fails. If the system is short of something, `*shortage` says of what, and
 * is otherwise NULL. */
int mr_socket_accept(int listener, mr_socket_address *peer, const char **shortage);
/* Whether there is something to read or accept, or the stream has ended, now or within that time. */
bool mr_socket_has_input(int socket, int milliseconds);
/* Whether the other end has closed, if only its sending half. */
bool mr_socket_has_closed(int socket);
/* Ends the connection under the thread that uses the socket, which still has to close it. */
void mr_socket_shut(int socket);
/* Drops some of what has come, or comes within a second. False if nothing does. */
bool mr_socket_skip(int socket);
void mr_socket_close(int socket);

/* A wakeup (an eventfd, or on Windows an event) wakes a thread that also polls a socket. -1, with errno, on
 * failure. */
int mr_wakeup_open(void);
void mr_wakeup_close(int wakeup);
void mr_wakeup_signal(int wakeup);
/* Sleeps until the wakeup is signalled or the time is up. Returns false as soon as the other end of `socket`,
 * which may be -1, has closed. */
bool mr_wakeup_wait(int wakeup, int socket, int milliseconds);

#endif
