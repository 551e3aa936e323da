/* The RAM that requests take together, from their first byte to their last. It is outside the engine's plan,
 * and must stay within what that leaves free. */
#ifndef MR_SERVER_REQUEST_MEMORY_H
#define MR_SERVER_REQUEST_MEMORY_H

#include "server/connections.h"

typedef enum mr_grant {
    MR_GRANT_GIVEN,
    MR_GRANT_LATER, /* others will finish or give way: ask again soon */
    MR_GRANT_REFUSED,
} mr_grant;

/* Raises the connection's share so that it covers `bytes` in all. Only its own thread changes a share. Unless
 * the caller `can_wait`, the answer is never MR_GRANT_LATER. */
mr_grant mr_request_memory_reserve(mr_connections *all, mr_connection *connection, size_t bytes,
                                   bool can_wait);
/* All of its share but `kept` bytes. */
void mr_request_memory_release(mr_connections *all, mr_connection *connection, size_t kept);

#endif
