/* libmicrohttpd's callbacks: checking a request's headers, receiving its body, calling its route's handler,
 * and sending the reply or the stream. */
#include "server/http.h"

#include "base/numbers.h"
#include "base/os.h"
#include "base/os_process.h"
#include "base/socket.h"
#include "base/work.h"
#include "server/absent_routes.h"
#include "server/access.h"
#include "server/internal.h"
#include "server/listener.h"
#include "server/web_page.h"

#include <microhttpd.h>
#include <stdlib.h>
#include <strings.h>

#define MAX_BODY (64 * MR_MIB)
#define SHUTDOWN_SECONDS 3.0 /* for the last replies to leave */
/* For when no other can be written. Clients of every API find its message. */
#define NO_RAM                                                                                               \
    "{\"type\":\"error\",\"error\":{\"type\":\"api_error\",\"message\":\"the server is out of RAM\"}}"
#define PAGE_POLICY                                                                                          \
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "          \
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"

enum {
    TIMEOUT_SECONDS = 120, /* with a client that neither sends nor reads */
    CONNECTION_BYTES = 128 << 10,
    TEXT_COPIES = 4, /* beside the body: its tree, a message, the prompt and the tokenizer's */
};

struct mr_http {
    mr_server *server;
    struct MHD_Daemon *daemon;
    mr_acceptor acceptor;
    _Atomic size_t requests; /* in progress */
};

typedef struct request_state {
    mr_http *http;
    struct MHD_Connection *connection;
    const mr_route *route; /* NULL for the page, and for preflights */
    mr_web_file file;
    bool preflight, body_unread;
    mr_buffer body;
    size_t dropped; /* of the body, after an error */
    mr_supervision supervision;
    mr_http_request request;
    size_t sent; /* of the request's `out`, in a stream */
    bool stream_ended;
} request_state;

static const char *header(const request_state *r, const char *name) {
    return MHD_lookup_connection_value(r->connection, MHD_HEADER_KIND, name);
}

/* ---- Replies ---- */

/* Before the reply's end leaves, since the client's next request may follow at once. */
static void keep_only_reply(mr_http_request *request) {
    mr_generation_free(request->stream);
    request->stream = NULL;
    mr_supervision_keep(request->supervision, request->out.length);
}

static ssize_t read_stream(void *user, uint64_t position, char *bytes, size_t room) {
    (void)position;
    request_state *r = user;
    mr_buffer *out = &r->request.out;
    if (r->sent == out->length && !r->stream_ended) {
        r->sent = out->length = 0;
        mr_supervision_generate(&r->supervision);
        r->stream_ended = !mr_generation_next(r->request.stream, out);
        mr_supervision_end(&r->supervision);
        if (r->stream_ended)
            keep_only_reply(&r->request);
    }
    if (out->failed)
        return MHD_CONTENT_READER_END_WITH_ERROR;
    size_t size = MR_MIN(room, out->length - r->sent);
    if (!size)
        return MHD_CONTENT_READER_END_OF_STREAM;
    memcpy(bytes, out->data + r->sent, size);
    r->sent += size;
    return (ssize_t)size;
}

/* A NULL value adds nothing. */
static void add_header(struct MHD_Response *reply, const char *name, const char *value) {
    if (value)
        MHD_add_response_header(reply, name, value);
}

static void add_headers(const request_state *r, unsigned status, struct MHD_Response *reply) {
    const mr_http_request *request = &r->request;
    const char *type = request->stream         ? "text/event-stream; charset=utf-8"
                       : request->content_type ? request->content_type
                                               : "application/json";
    add_header(reply, "Content-Type", status == 204 ? NULL : type);
    add_header(reply, "Cache-Control", "no-cache");
    add_header(reply, "X-Content-Type-Options", "nosniff");
    add_header(reply, "X-Accel-Buffering", request->stream ? "no" : NULL);
    add_header(reply, "Content-Security-Policy", r->file.content_type ? PAGE_POLICY : NULL);
    add_header(reply, "Retry-After", status == 429 || status == 503 ? "2" : NULL);
    add_header(reply, "WWW-Authenticate", status == 401 ? "Bearer" : NULL);
    add_header(reply, "Allow", status != 405 ? NULL : r->route ? r->route->method : "GET");
    add_header(reply, "Vary", "Origin");
    if (!mr_access_shares_with(&request->server->setup, header(r, "Origin")))
        return;
    add_header(reply, "Access-Control-Allow-Origin", header(r, "Origin"));
    add_header(reply, "Access-Control-Expose-Headers", "Retry-After");
    if (r->preflight) {
        add_header(reply, "Access-Control-Allow-Methods", "GET, POST");
        add_header(reply, "Access-Control-Allow-Headers", header(r, "Access-Control-Request-Headers"));
        add_header(reply, "Access-Control-Allow-Private-Network", "true");
        add_header(reply, "Access-Control-Max-Age", "600");
    }
}

/* The log gets the field's name, but not the message, which can quote the request. */
static void put_error(request_state *r) {
    mr_http_request *request = &r->request;
    const mr_http_error *http_error = &request->error;
    mr_buffer_free(&request->out);
    request->content_type = NULL;
    if (request->api)
        request->api->put_error(http_error, &request->out);
    else
        (header(r, "anthropic-version") ? mr_http_error_put_anthropic
                                        : mr_http_error_put_openai)(http_error, &request->out);
    if (request->api && !request->generated) {
        mr_monitor_refusal(&request->server->monitor);
        mr_log_add(&request->server->log, "%s refused with %u: %s", request->api->name, http_error->status,
                   http_error->code       ? http_error->code
                   : http_error->field[0] ? http_error->field
                                          : "invalid request");
    }
}

static enum MHD_Result send_reply(request_state *r) {
    mr_http_request *request = &r->request;
    if (request->out.failed)
        mr_http_error_memory(&request->error);
    if (request->error.status)
        put_error(r);
    const mr_text body = request->out.failed ? mr_text_of(NO_RAM) : mr_buffer_text(&request->out);
    unsigned status = request->error.status ? request->error.status : request->status ? request->status : 200;
    struct MHD_Response *reply =
        request->stream
            ? MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, 32 << 10, read_stream, r, NULL)
            : MHD_create_response_from_buffer(body.length, (void *)body.data, MHD_RESPMEM_PERSISTENT);
    if (!reply)
        return MHD_NO;
    add_headers(r, status, reply);
    enum MHD_Result queued = MHD_queue_response(r->connection, status, reply);
    MHD_destroy_response(reply);
    return queued;
}

/* ---- Requests ---- */

static void refuse_size(request_state *r) {
    mr_http_error_set(&r->request.error, 413, "body_too_large", "the body has more than %d MiB: send less",
                      (int)(MAX_BODY / MR_MIB));
}

/* All that the headers alone decide. */
static void check_headers(request_state *r, const char *path, const char *method) {
    mr_http_error *http_error = &r->request.error;
    const mr_server_setup *setup = &r->request.server->setup;
    const mr_caller caller = {header(r, "Host"), header(r, "Origin"), header(r, "Authorization"),
                              header(r, "x-api-key")};
    r->preflight = !strcmp(method, "OPTIONS");
    r->route = r->preflight ? NULL : mr_route_find(path);
    r->request.api = r->route ? r->route->api : NULL;
    mr_access_check(setup, &caller, r->route && !r->route->needs_no_key, http_error);
    if (r->route && r->route->controls)
        mr_access_check_control(setup, &caller, http_error);
    if (r->preflight) {
        if (caller.origin && !mr_access_shares_with(setup, caller.origin))
            mr_http_error_set(http_error, 403, "foreign_origin", "add this page's origin to --cors-origins");
        return;
    }
    if (!r->route && !mr_web_file_find(mr_text_of(path), &r->file))
        mr_http_error_set(http_error, 404, "not_found", "there is no route %.200s: %s", path,
                          mr_absent_route_advice(path));
    const char *wanted = r->route ? r->route->method : "GET";
    if (strcmp(strcmp(method, "HEAD") ? method : "GET", wanted) != 0)
        mr_http_error_set(http_error, 405, "wrong_method", "%.200s takes %s", path, wanted);
    const char *length = header(r, "Content-Length"), *encoding = header(r, "Content-Encoding");
    if (length && strtoull(length, NULL, 10) > MAX_BODY)
        refuse_size(r);
    if (encoding && strcasecmp(encoding, "identity") != 0)
        mr_http_error_set(http_error, 415, "compressed_body",
                          "the body is compressed: send it without Content-Encoding");
}

static void drop_body(request_state *r) {
    mr_buffer_free(&r->body);
    mr_supervision_keep(&r->supervision, 0);
}

/* No reply can be sent in the middle of a body, so after an error the rest is dropped. */
static void receive(request_state *r, mr_text bytes) {
    mr_http_error *http_error = &r->request.error;
    if (http_error->status) {
        r->dropped += bytes.length;
        return;
    }
    if (r->body.length + bytes.length > MAX_BODY)
        refuse_size(r);
    else if (mr_supervision_reserve(&r->supervision, bytes.length))
        mr_buffer_append(&r->body, bytes);
    else
        *http_error = r->supervision.http_error;
    if (r->body.failed)
        mr_http_error_memory(http_error);
    if (http_error->status)
        drop_body(r);
}

static void handle(request_state *r) {
    mr_http_request *request = &r->request;
    request->body = mr_buffer_text(&r->body);
    if (r->route) {
        MHD_set_connection_option(r->connection, MHD_CONNECTION_OPTION_TIMEOUT, 0U); /* it waits for us */
        mr_supervision_prepare(&r->supervision);
        if (mr_work_reserve(TEXT_COPIES * request->body.length))
            r->route->handler(request);
        mr_supervision_end(&r->supervision);
        if (r->supervision.http_error.status)
            request->error = r->supervision.http_error;
        MHD_set_connection_option(r->connection, MHD_CONNECTION_OPTION_TIMEOUT, (unsigned)TIMEOUT_SECONDS);
    } else if (r->preflight) {
        request->status = 204;
    } else {
        request->content_type = r->file.content_type;
        mr_buffer_append(&request->out, r->file.body);
    }
    mr_buffer_free(&r->body); /* its reservation stays, for what was parsed from it */
    if (!request->stream)
        keep_only_reply(request);
}

/* Called once with the headers, then with each piece of the body, and once more at its end. */
static enum MHD_Result on_request(void *user, struct MHD_Connection *connection, const char *path,
                                  const char *method, const char *version, const char *bytes, size_t *size,
                                  void **state) {
    (void)version;
    request_state *r = *state;
    if (r && *size) {
        receive(r, (mr_text){bytes, *size});
        *size = 0;
        return r->dropped > MAX_BODY ? MHD_NO : MHD_YES; /* a body in chunks need never end */
    }
    if (r) {
        if (!r->request.error.status)
            handle(r);
        return send_reply(r);
    }
    mr_connection *own =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    if (!own || !(*state = r = calloc(1, sizeof *r)))
        return MHD_NO;
    r->http = user;
    r->connection = connection;
    atomic_fetch_add(&r->http->requests, 1);
    r->request.server = r->http->server;
    r->request.socket = own->socket;
    r->request.supervision = &r->supervision;
    r->supervision = (mr_supervision){.connections = &r->request.server->connections,
                                      .connection = own,
                                      .slices = &r->request.server->slices};
    mr_connections_set_activity(r->supervision.connections, own, MR_ACTIVITY_TRANSFERRING);
    r->request.accept = header(r, "Accept") ? header(r, "Accept") : "";
    check_headers(r, path, method);
    r->body_unread =
        r->request.error.status && (header(r, "Content-Length") || header(r, "Transfer-Encoding"));
    return r->body_unread ? send_reply(r) : MHD_YES;
}

static void on_end(void *user, struct MHD_Connection *connection, void **state,
                   enum MHD_RequestTerminationCode cause) {
    (void)connection, (void)cause;
    request_state *r = *state;
    if (!r)
        return;
    mr_generation_free(r->request.stream);
    mr_buffer_free(&r->request.out);
    drop_body(r);
    mr_connections_set_activity(r->supervision.connections, r->supervision.connection, MR_ACTIVITY_IDLE);
    atomic_fetch_sub(&((mr_http *)user)->requests, 1);
    if (r->body_unread)
        mr_linger(r->request.socket);
    free(r);
    *state = NULL;
}

/* ---- The daemon ---- */

static void on_connection(void *user, struct MHD_Connection *connection, void **own,
                          enum MHD_ConnectionNotificationCode event) {
    mr_connections *all = user;
    if (event == MHD_CONNECTION_NOTIFY_STARTED)
        *own = mr_connections_add(
            all, (int)MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd);
    else if (*own)
        mr_connections_remove(all, *own);
}

static bool adopt(void *user, int socket, const mr_socket_address *peer) {
    return MHD_add_connection(user, (MHD_socket)socket, (const struct sockaddr *)peer->bytes,
                              (socklen_t)peer->size) == MHD_YES;
}

moraine_status mr_http_start(mr_server *server, int listener, mr_http **http, moraine_error *error) {
    mr_http *made = calloc(1, sizeof *made);
    if (!made) {
        mr_socket_close(listener);
        return mr_fail_memory(error, "the server");
    }
    made->server = server;
    /* The acceptor keeps the limit. The library's own count lags behind, and must not reach its. */
    made->daemon = MHD_start_daemon(
        MHD_USE_THREAD_PER_CONNECTION | MHD_USE_AUTO_INTERNAL_THREAD | MHD_USE_ITC | MHD_USE_NO_LISTEN_SOCKET,
        0, NULL, NULL, on_request, made, MHD_OPTION_NOTIFY_CONNECTION, on_connection, &server->connections,
        MHD_OPTION_NOTIFY_COMPLETED, on_end, made, MHD_OPTION_CONNECTION_LIMIT,
        (unsigned)(2 * server->connections.limit), MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)TIMEOUT_SECONDS,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)CONNECTION_BYTES, MHD_OPTION_END);
    made->acceptor = (mr_acceptor){
        .listener = listener, .connections = &server->connections, .adopt = adopt, .user = made->daemon};
    if (!made->daemon || !mr_acceptor_start(&made->acceptor)) {
        if (made->daemon)
            MHD_stop_daemon(made->daemon);
        mr_socket_close(listener);
        free(made);
        return mr_fail(error, MORAINE_ERROR_IO, "cannot start the server's thread: close other programs");
    }
    *http = made;
    return MORAINE_OK;
}

void mr_http_stop(mr_http *http) {
    if (!http)
        return;
    for (double until = mr_seconds() + SHUTDOWN_SECONDS;
         atomic_load(&http->requests) && mr_seconds() < until;)
        mr_sleep(0.01);
    mr_acceptor_stop(&http->acceptor);
    mr_socket_close(http->acceptor.listener);
    MHD_stop_daemon(http->daemon);
    free(http);
}
