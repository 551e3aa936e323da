/* HTTP, by libmicrohttpd, with a thread for each connection. */
#ifndef MR_SERVER_HTTP_H
#define MR_SERVER_HTTP_H

#include "server/server.h"

typedef struct mr_http mr_http;

/* Takes over `listener`. Its threads inherit the caller's processors, so the caller must not be pinned. */
moraine_status mr_http_start(mr_server *server, int listener, mr_http **http, moraine_error *error);
/* No task may be unfinished. */
void mr_http_stop(mr_http *http);

#endif
