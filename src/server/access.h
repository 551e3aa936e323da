/* Access control: the API key and CORS. Without a key, any web page that the user opens could reach the
 * server: directly (CSRF), which the check of Origin stops, or under a name of its own that points here (DNS
 * rebinding), which the check of Host stops. */
#ifndef MR_SERVER_ACCESS_H
#define MR_SERVER_ACCESS_H

#include "server/api/http_error.h"
#include "server/server.h"

/* A request's headers. Each may be NULL. */
typedef struct mr_caller {
    const char *host, *origin, *authorization, *api_key;
} mr_caller;

/* Refuses settings that are malformed, or that expose the server by accident. */
moraine_status mr_access_check_setup(const mr_server_setup *setup, bool loopback, moraine_error *error);
/* Whether pages of `origin`, which may be NULL, get CORS headers. */
bool mr_access_shares_with(const mr_server_setup *setup, const char *origin);
void mr_access_check(const mr_server_setup *setup, const mr_caller *caller, bool needs_key,
                     mr_http_error *http_error);
/* In addition, for the routes that control the server: --cors-origins does not open them to a page. */
void mr_access_check_control(const mr_server_setup *setup, const mr_caller *caller,
                             mr_http_error *http_error);

#endif
