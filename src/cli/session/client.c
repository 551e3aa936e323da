/* One request at a time to the running server, through libcurl. */
#include "cli/session/client.h"

#include "base/numbers.h"
#include "cli/io/signals.h"

#include <curl/curl.h>

#define MAX_REPLY_BYTES (16 * MR_MIB)
enum { CONNECT_SECONDS = 5, GET_SECONDS = 30 }; /* a POST may wait for the engine, and has no limit */

mr_client mr_client_of(const mr_settings *settings) {
    const char *host = settings->host ? settings->host : MR_DEFAULT_HOST;
    host = !strcmp(host, "0.0.0.0") ? "127.0.0.1" : !strcmp(host, "::") ? "::1" : host;
    const bool version_6 = strchr(host, ':');
    mr_client client = {0};
    snprintf(client.url, sizeof client.url, "http://%s%.255s%s:%u", version_6 ? "[" : "", host,
             version_6 ? "]" : "", settings->port.given ? (unsigned)settings->port.value : MR_DEFAULT_PORT);
    if (settings->api_key && !settings->no_api_key)
        client.key =
            (mr_text){settings->api_key, strcspn(settings->api_key, settings->api_key_is_list ? "," : "")};
    return client;
}

static size_t receive(char *bytes, size_t size, size_t count, void *user) {
    mr_buffer *received = user;
    mr_buffer_append(received, (mr_text){bytes, size * count});
    return received->failed || received->length > MAX_REPLY_BYTES ? 0 : size * count;
}

static int must_abort(void *user, curl_off_t a, curl_off_t b, curl_off_t c, curl_off_t d) {
    (void)user, (void)a, (void)b, (void)c, (void)d;
    return mr_interrupted();
}

static CURLcode transfer(CURL *handle, const mr_client *client, const char *path, const char *body,
                         mr_buffer *received) {
    char url[sizeof client->url + 128];
    snprintf(url, sizeof url, "%s%s", client->url, path);
    mr_buffer key = {0};
    mr_buffer_append(&key, client->key);
    mr_buffer_append(&key, (mr_text){"", 1});
    CURLcode code = key.failed ? CURLE_OUT_OF_MEMORY : curl_easy_setopt(handle, CURLOPT_URL, url);
    if (code == CURLE_OK && client->key.length) {
        curl_easy_setopt(handle, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        code = curl_easy_setopt(handle, CURLOPT_XOAUTH2_BEARER, key.data);
    }
    mr_buffer_free(&key);
    curl_easy_setopt(handle, CURLOPT_NOPROXY, "*");
    curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_SECONDS);
    curl_easy_setopt(handle, CURLOPT_TIMEOUT, body ? 0L : (long)GET_SECONDS);
    curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(handle, CURLOPT_WRITEDATA, received);
    curl_easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, must_abort);
    curl_easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);
    if (body)
        curl_easy_setopt(handle, CURLOPT_POSTFIELDS, body);
    return code == CURLE_OK ? curl_easy_perform(handle) : code;
}

static moraine_status refuse_stranger(const mr_client *client, moraine_error *error) {
    return mr_fail(error, MORAINE_ERROR_FORMAT, "what answers at %s is not Moraine: check --host and --port",
                   client->url);
}

static moraine_status explain(const mr_client *client, CURLcode code, const mr_client_reply *reply,
                              moraine_error *error) {
    if (code == CURLE_ABORTED_BY_CALLBACK)
        return mr_fail(error, MORAINE_CANCELLED, "interrupted");
    if (reply->absent)
        return mr_fail(error, MORAINE_ERROR_IO,
                       "no server runs at %s: start one with `moraine serve`, or give its --host and --port",
                       client->url);
    if (code == CURLE_URL_MALFORMAT)
        return mr_fail(
            error, MORAINE_ERROR_ARGUMENT,
            "--host takes only a name or an address, such as localhost or ::1: give the port with --port");
    if (code != CURLE_OK)
        return mr_fail(error, MORAINE_ERROR_IO, "no answer from %s (%s): check --host and --port",
                       client->url, curl_easy_strerror(code));
    if (!json_object_is_type(reply->body, json_type_object))
        return refuse_stranger(client, error);
    if (reply->status == 200)
        return MORAINE_OK;
    if (reply->status == 401)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "the server at %s %s: give its own with --api-key or $MORAINE_API_KEY", client->url,
                       client->key.length ? "refuses the key" : "needs a key");
    const mr_text message =
        mr_json_text(json_object_object_get(json_object_object_get(reply->body, "error"), "message"));
    return mr_fail(error, MORAINE_ERROR_IO, "the server at %s answers %ld: %s", client->url, reply->status,
                   message.data ? message.data : "it gives no reason");
}

moraine_status mr_client_call(const mr_client *client, const char *path, const char *body,
                              mr_client_reply *reply, moraine_error *error) {
    *reply = (mr_client_reply){0};
    if (curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK)
        return mr_fail_memory(error, "an HTTP client");
    CURL *handle = curl_easy_init();
    mr_buffer received = {0};
    const CURLcode code = handle ? transfer(handle, client, path, body, &received) : CURLE_OUT_OF_MEMORY;
    reply->absent = code == CURLE_COULDNT_CONNECT;
    if (code == CURLE_OK) {
        curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &reply->status);
        mr_json_parse(mr_buffer_text(&received), "the reply", &reply->body, NULL);
    }
    mr_buffer_free(&received);
    curl_easy_cleanup(handle);
    curl_global_cleanup();
    return explain(client, code, reply, error);
}

moraine_status mr_client_health(const mr_client *client, mr_client_reply *reply, moraine_error *error) {
    mr_client keyless = *client; /* no key goes to a program that is not known to be ours */
    keyless.key = (mr_text){0};
    const moraine_status status = mr_client_call(&keyless, "/health", NULL, reply, error);
    if (mr_text_is(mr_json_text(json_object_object_get(reply->body, "service")), "moraine"))
        return MORAINE_OK;
    return reply->status && reply->status != 403 ? refuse_stranger(client, error) : status;
}
