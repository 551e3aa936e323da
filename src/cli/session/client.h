/* A client of the running server, which it finds by the settings that `serve` takes: host, port and key. */
#ifndef MR_CLI_SESSION_CLIENT_H
#define MR_CLI_SESSION_CLIENT_H

#include "cli/options/options.h"
#include "json/json.h"

#define MR_DEFAULT_HOST "127.0.0.1"
enum { MR_DEFAULT_PORT = 8080 };

typedef struct mr_client {
    char url[320]; /* as in http://127.0.0.1:8080 */
    mr_text key;   /* points into the settings; empty if there is none */
} mr_client;

/* A server that listens on all addresses is called on loopback. Of a list of keys, the first is sent. */
mr_client mr_client_of(const mr_settings *settings);

typedef struct mr_client_reply {
    long status;       /* HTTP's; 0 if no reply came */
    bool absent;       /* nothing listens at the address */
    json_object *body; /* NULL unless it is JSON. The caller releases it with json_object_put */
} mr_client_reply;

/* Sends a GET, or a POST if `body` is not NULL, and never through a proxy. Fails unless the reply is JSON
 * with status 200; `*reply` is set in any case, since /health explains itself with a 503. */
moraine_status mr_client_call(const mr_client *client, const char *path, const char *body,
                              mr_client_reply *reply, moraine_error *error);
/* Asks /health, which needs no key. Succeeds if Moraine answers, in whatever state. */
moraine_status mr_client_health(const mr_client *client, mr_client_reply *reply, moraine_error *error);

#endif
