/* The RAM budget that all requests share, from a request's first byte to its last: bodies, JSON trees, images
 * and prompts. It is outside the engine's memory plan, and must stay within what that leaves free. */
#ifndef MR_SERVER_REQUEST_MEMORY_H
#define MR_SERVER_REQUEST_MEMORY_H

#include "server/connections.h"

typedef enum mr_grant {
    MR_GRANT_GIVEN,
    MR_GRANT_LATER, /* others will finish or be evicted: ask again soon */
    MR_GRANT_REFUSED,
} mr_grant;

/* Raises the connection's reservation to at least `bytes` in all. Only its own thread changes a reservation.
 * Unless the caller `can_wait`, the result is never MR_GRANT_LATER. */
mr_grant mr_request_memory_reserve(mr_connections *all, mr_connection *connection, size_t bytes,
                                   bool can_wait);
/* Releases all but `kept` bytes. */
void mr_request_memory_release(mr_connections *all, mr_connection *connection, size_t kept);

#endif
