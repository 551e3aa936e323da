/* What base/socket.c needs of Windows. */
#ifndef MR_BASE_WINDOWS_SOCKETS_H
#define MR_BASE_WINDOWS_SOCKETS_H

#include <ws2tcpip.h>

/* Comes before the first look-up or socket. */
void mr_sockets_start(void);
const char *mr_sockets_explain_lookup(int failure);

#endif
