/* The routes of other servers, which clients try here. */
#ifndef MR_SERVER_ABSENT_ROUTES_H
#define MR_SERVER_ABSENT_ROUTES_H

/* What to tell a client that asks for a path without a route. */
const char *mr_absent_route_advice(const char *path);

#endif
