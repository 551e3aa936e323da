/* Concurrent HTTP requests through libcurl, timed at the client. */
#include "cli/bench/remote/http.h"

#include "base/numbers.h"
#include "base/os.h"
#include "base/socket.h"
#include "cli/io/signals.h"

#include <ctype.h>
#include <strings.h>

#define MAX_REPLY_BYTES (64 * MR_MIB)
enum { CONNECT_SECONDS = 30, GET_SECONDS = 60, POLL_MS = 100 };

/* ---- Addresses ---- */

static void remove_ending(char *text, const char *ending) {
    size_t length = strlen(text), cut = strlen(ending);
    if (length >= cut && !strcmp(text + length - cut, ending))
        text[length - cut] = 0;
}

static bool names_version(const char *path) {
    while ((path = strstr(path, "/v")))
        if (isdigit((unsigned char)*(path += 2)))
            return true;
    return false;
}

static bool is_loopback(const char *host) {
    mr_socket_address address;
    return !strcasecmp(host, "localhost") || !strcmp(host, "[::1]") ||
           (mr_address_parse(host, false, &address) && mr_address_is_loopback(&address));
}

moraine_status mr_remote_http_locate(mr_remote_http *http, const char *url, moraine_error *error) {
    CURLU *parts = curl_url();
    char *whole = NULL, *host = NULL, *path = NULL;
    bool valid = parts && strlen(url) < sizeof http->api / 2 && !strpbrk(url, "?#") &&
                 !curl_url_set(parts, CURLUPART_URL, url, CURLU_GUESS_SCHEME | CURLU_DISALLOW_USER) &&
                 !curl_url_get(parts, CURLUPART_URL, &whole, 0) &&
                 !curl_url_get(parts, CURLUPART_HOST, &host, 0) &&
                 !curl_url_get(parts, CURLUPART_PATH, &path, 0) &&
                 (!strncmp(whole, "http://", 7) || !strncmp(whole, "https://", 8));
    if (valid) {
        remove_ending(whole, "/");
        remove_ending(whole, "/chat/completions");
        snprintf(http->api, sizeof http->api, "%s%s", whole, names_version(path) ? "" : "/v1");
        remove_ending(whole, "/v1");
        snprintf(http->root, sizeof http->root, "%s", whole);
        snprintf(http->host, sizeof http->host, "%s", host);
        http->loopback = is_loopback(host);
    }
    curl_free(whole);
    curl_free(host);
    curl_free(path);
    curl_url_cleanup(parts);
    return valid ? MORAINE_OK
                 : mr_fail(error, MORAINE_ERROR_ARGUMENT,
                           "--url takes an http or https address without a user or a query, such as "
                           "http://127.0.0.1:8080");
}

/* ---- Connections ---- */

static bool add_header(mr_remote_http *http, const char *line) {
    struct curl_slist *longer = curl_slist_append(http->headers, line);
    http->headers = longer ? longer : http->headers;
    return longer;
}

moraine_status mr_remote_http_open(mr_remote_http *http, const char *url, const char *key,
                                   moraine_error *error) {
    *http = (mr_remote_http){0};
    MR_TRY(mr_remote_http_locate(http, url, error));
    http->connections = curl_multi_init();
    /* An empty "Expect:" disables 100-continue, whose round trip would add to the time to first token. */
    bool ready = http->connections && add_header(http, "Content-Type: application/json") &&
                 add_header(http, "Expect:");
    if (ready && key && *key) {
        mr_buffer line = {0};
        mr_buffer_add(&line, "Authorization: Bearer ");
        mr_buffer_append(&line, (mr_text){key, strlen(key) + 1});
        ready = !line.failed && add_header(http, line.data);
        mr_buffer_free(&line);
    }
    return ready ? MORAINE_OK : mr_fail_memory(error, "an HTTP client");
}

void mr_remote_http_close(mr_remote_http *http) {
    curl_multi_cleanup(http->connections);
    curl_slist_free_all(http->headers);
}

/* ---- Calls ---- */

typedef struct transfer {
    mr_remote_call *call;
    CURL *handle;
    mr_buffer reply;
    uint64_t received;
} transfer;

static size_t receive(char *bytes, size_t size, size_t count, void *user) {
    transfer *t = user;
    mr_text text = {bytes, size * count};
    t->received += text.length;
    if (t->received > MAX_REPLY_BYTES)
        return 0;
    curl_easy_getinfo(t->handle, CURLINFO_RESPONSE_CODE, &t->call->status);
    if (t->call->stream && t->call->status == 200)
        mr_remote_stream_feed(t->call->stream, text, mr_seconds());
    else
        mr_buffer_append(&t->reply, text);
    return text.length;
}

static bool start(mr_remote_http *http, transfer *t) {
    mr_remote_call *call = t->call;
    char url[sizeof http->api + 32];
    snprintf(url, sizeof url, "%s%s", call->base, call->path);
    CURL *handle = t->handle = curl_easy_init();
    if (!handle || curl_easy_setopt(handle, CURLOPT_URL, url) != CURLE_OK)
        return false;
    curl_easy_setopt(handle, CURLOPT_HTTPHEADER, http->headers);
    curl_easy_setopt(handle, CURLOPT_USERAGENT, "moraine/" MORAINE_VERSION);
    curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(handle, CURLOPT_TIMEOUT,
                     call->body.length ? (long)MR_REMOTE_TIMEOUT_SECONDS : GET_SECONDS);
    curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(handle, CURLOPT_WRITEDATA, t);
    if (http->loopback)
        curl_easy_setopt(handle, CURLOPT_NOPROXY, "*");
    if (call->body.length) {
        curl_easy_setopt(handle, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)call->body.length);
        curl_easy_setopt(handle, CURLOPT_POSTFIELDS, call->body.data);
    }
    call->sent = mr_seconds();
    return curl_multi_add_handle(http->connections, handle) == CURLM_OK;
}

static void finish(transfer *t, CURLcode result) {
    mr_remote_call *call = t->call;
    call->ended = mr_seconds();
    curl_easy_getinfo(t->handle, CURLINFO_RESPONSE_CODE, &call->status);
    mr_json_parse(mr_buffer_text(&t->reply), "the reply", &call->reply, NULL); /* stays NULL if it is not */
    if (result != CURLE_OK) {
        snprintf(call->problem, sizeof call->problem, "%s",
                 t->received > MAX_REPLY_BYTES ? "the reply exceeds 64 MiB" : curl_easy_strerror(result));
    } else if (call->status != 200) {
        mr_text message = mr_remote_error_message(call->reply);
        snprintf(call->problem, sizeof call->problem, "HTTP %ld: %.*s", call->status, (int)message.length,
                 message.data);
    } else if (call->stream) {
        mr_remote_stream_end(call->stream, call->ended);
        snprintf(call->problem, sizeof call->problem, "%s", call->stream->problem);
    }
}

static moraine_status wait_for_all(mr_remote_http *http, transfer *transfers, size_t count,
                                   moraine_error *error) {
    while (!mr_interrupted()) {
        int running = 0, queued = 0;
        CURLMcode code = curl_multi_perform(http->connections, &running);
        for (CURLMsg *done; (done = curl_multi_info_read(http->connections, &queued));)
            for (size_t i = 0; i < count; i++)
                if (transfers[i].handle == done->easy_handle)
                    finish(&transfers[i], done->data.result);
        if (code == CURLM_OK && !running)
            return MORAINE_OK;
        if (code == CURLM_OK)
            code = curl_multi_poll(http->connections, NULL, 0, POLL_MS, NULL);
        if (code != CURLM_OK)
            return mr_fail(error, MORAINE_ERROR_IO, "the HTTP client failed: %s", curl_multi_strerror(code));
    }
    return MORAINE_CANCELLED;
}

moraine_status mr_remote_http_run(mr_remote_http *http, mr_remote_call *calls, size_t count,
                                  moraine_error *error) {
    transfer transfers[MR_REMOTE_MAX_CLIENTS] = {0};
    bool started = true;
    for (size_t i = 0; i < count && started; i++) {
        transfers[i].call = &calls[i];
        started = start(http, &transfers[i]);
    }
    moraine_status status =
        started ? wait_for_all(http, transfers, count, error) : mr_fail_memory(error, "an HTTP request");
    for (size_t i = 0; i < count && transfers[i].handle; i++) {
        curl_multi_remove_handle(http->connections, transfers[i].handle);
        curl_easy_cleanup(transfers[i].handle);
        mr_buffer_free(&transfers[i].reply);
    }
    return status;
}
