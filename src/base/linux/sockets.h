/* What base/socket.c needs of Linux. */
#ifndef MR_BASE_LINUX_SOCKETS_H
#define MR_BASE_LINUX_SOCKETS_H

#include <arpa/inet.h>
#include <netdb.h>

static inline void mr_sockets_start(void) {}

static inline const char *mr_sockets_explain_lookup(int failure) {
    return gai_strerror(failure);
}

#endif
