/* The HTTP client of `bench --url`: one request, or several concurrently. */
#ifndef MR_CLI_BENCH_REMOTE_HTTP_H
#define MR_CLI_BENCH_REMOTE_HTTP_H

#include "cli/bench/remote/stream.h"

#include <curl/curl.h>

enum { MR_REMOTE_MAX_CLIENTS = 4, MR_REMOTE_TIMEOUT_SECONDS = 1800 };

typedef struct mr_remote_http {
    char api[1024];  /* such as http://127.0.0.1:8080/v1 */
    char root[1024]; /* the same without its /v1 */
    char host[256];
    bool loopback;
    CURLM *connections;
    struct curl_slist *headers;
} mr_remote_http;

/* Fills in the addresses from a URL that names the server, its API or its chat route. Opens nothing. */
moraine_status mr_remote_http_locate(mr_remote_http *http, const char *url, moraine_error *error);
/* `key` may be NULL. Close it even after a failure. */
moraine_status mr_remote_http_open(mr_remote_http *http, const char *url, const char *key,
                                   moraine_error *error);
void mr_remote_http_close(mr_remote_http *http);

typedef struct mr_remote_call {
    const char *base, *path;
    mr_text body;             /* empty for a GET */
    mr_remote_stream *stream; /* takes the reply if that has status 200; may be NULL */
    /* The outcome. Start from zeros, and release `reply` with json_object_put. */
    long status;        /* 0 if no reply came */
    json_object *reply; /* NULL if it went to `stream` or is not JSON */
    char problem[320];  /* empty after a whole reply with status 200 */
    double sent, ended;
} mr_remote_call;

/* Sends up to MR_REMOTE_MAX_CLIENTS calls together, and waits for all. Fails only if this side does, or the
 * user interrupts. */
moraine_status mr_remote_http_run(mr_remote_http *http, mr_remote_call *calls, size_t count,
                                  moraine_error *error);

#endif
