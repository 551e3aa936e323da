/* Requests to the Hub. Its headers mean what they mean to huggingface_hub, its own client. */
#include "hub/request.h"

#include "base/callbacks.h"
#include "base/numbers.h"
#include "base/os.h"
#include "base/os_process.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#define FIRST_BACKOFF 0.25
#define MAX_BACKOFF 30.0
#define MAX_WAIT 900.0
#define POLL_SECONDS 0.1
#define MAX_BODY (64 * MR_MIB)

enum {
    SILENT_SECONDS = 30,    /* before a connection counts as dead */
    UNANSWERED_RETRIES = 2, /* a host that has never answered is more likely wrong than busy */
};

mr_url mr_hub_file_url(const mr_hub_source *source, const mr_hub_file *file) {
    mr_url url;
    snprintf(url.text, sizeof url.text, "%s/%s/resolve/%s/%s", source->endpoint, file->repository,
             file->revision, file->path);
    return url;
}

static void keep_header(mr_text line, const char *label, char *value, size_t capacity) {
    if (line.length < strlen(label) || strncasecmp(line.data, label, strlen(label)) != 0)
        return;
    line = mr_text_skip(line, strlen(label));
    while (line.length && line.data[0] == ' ')
        line = mr_text_skip(line, 1);
    while (line.length && (unsigned char)line.data[line.length - 1] <= ' ')
        line.length--;
    snprintf(value, capacity, "%.*s", (int)line.length, line.data);
}

static size_t on_header(char *bytes, size_t unit, size_t count, void *user) {
    mr_hub_headers *h = user;
    const mr_text line = {bytes, unit * count};
    if (mr_text_starts(line, mr_text_of("HTTP/")))
        *h = (mr_hub_headers){0};
    keep_header(line, "content-range:", h->content_range, sizeof h->content_range);
    keep_header(line, "ratelimit:", h->rate_limit, sizeof h->rate_limit);
    keep_header(line, "x-error-code:", h->error_code, sizeof h->error_code);
    keep_header(line, "link:", h->link, sizeof h->link);
    return line.length;
}

void mr_request_configure(mr_request *request, const mr_hub_source *source, const char *url,
                          const char *range) {
    CURL *handle = request->handle;
    curl_easy_setopt(handle, CURLOPT_URL, url);
    curl_easy_setopt(handle, CURLOPT_RANGE, range);
    curl_easy_setopt(handle, CURLOPT_USERAGENT, "moraine/" MORAINE_VERSION);
    curl_easy_setopt(handle, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(handle, CURLOPT_MAXREDIRS, 10L);
#if CURL_AT_LEAST_VERSION(7, 85, 0)
    curl_easy_setopt(handle, CURLOPT_REDIR_PROTOCOLS_STR, "http,https");
#else
    curl_easy_setopt(handle, CURLOPT_REDIR_PROTOCOLS, (long)(CURLPROTO_HTTP | CURLPROTO_HTTPS));
#endif
    if (source->token[0]) { /* libcurl withholds it after a redirect to another host, port or scheme */
        curl_easy_setopt(handle, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(handle, CURLOPT_XOAUTH2_BEARER, source->token);
    }
    if (source->certificates) {
        curl_easy_setopt(handle, CURLOPT_CAINFO, source->certificates);
        curl_easy_setopt(handle, CURLOPT_PROXY_CAINFO, source->certificates);
    }
    /* Windows otherwise refuses a certificate whose list of revocations it cannot reach, as behind many
     * proxies. */
    curl_easy_setopt(handle, CURLOPT_SSL_OPTIONS, (long)CURLSSLOPT_REVOKE_BEST_EFFORT);
    curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, (long)SILENT_SECONDS);
    curl_easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, (long)SILENT_SECONDS);
    curl_easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(handle, CURLOPT_BUFFERSIZE, (long)(MR_MIB / 2));
    curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, request->problem);
    curl_easy_setopt(handle, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(handle, CURLOPT_HEADERDATA, &request->headers);
}

long mr_request_status(const mr_request *request) {
    long status = 0;
    curl_easy_getinfo(request->handle, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

/* ---- Failures ---- */

/* The hub redirects to its CDN with a signed address, which expires. Asking the hub again gives a new one. */
static bool is_signature_refused(const mr_request *request) {
    long redirects = 0;
    curl_easy_getinfo(request->handle, CURLINFO_REDIRECT_COUNT, &redirects);
    return mr_request_status(request) == 403 && redirects && !request->headers.error_code[0];
}

bool mr_request_is_refused(const mr_request *request, CURLcode result) {
    const long status = mr_request_status(request);
    const bool final = status >= 400 || result == CURLE_OK || result == CURLE_WRITE_ERROR; /* no redirect */
    return final && status != 200 && status != 206 && status != 408 && status != 429 && status < 500 &&
           !is_signature_refused(request);
}

moraine_status mr_request_refusal(const mr_request *request, const mr_hub_source *source, const char *what,
                                  moraine_error *error) {
    static const struct {
        const char *code, *cause;
    } causes[] = {
        {"RevisionNotFound", "the repository no longer has that revision: name its files with -hf, after "
                             "`moraine rm` if they came that way"},
        {"EntryNotFound", "that revision has no such file"},
        {"GatedRepo", "the repository is gated: accept its terms on its page, and set HF_TOKEN to a token of "
                      "that account, or run `hf auth login`"},
        {"RepoNotFound", "there is no such repository, or it is private: check the name, or set HF_TOKEN"},
        {"EgressLimitReached", "the account has reached its download limit"},
    };
    const long status = mr_request_status(request);
    const char *remedy =
        status != 401 && status != 403 ? "check HF_ENDPOINT and any proxy"
        : source->token[0]
            ? "check the name, that HF_TOKEN or the token of `hf auth login` is valid, and that "
              "its account has accepted the model's terms"
            : "check the name, and set HF_TOKEN to the token of an account that may read it";
    for (size_t i = 0; i < MR_COUNT(causes); i++)
        if (!strcmp(request->headers.error_code, causes[i].code))
            remedy = causes[i].cause;
    return mr_fail(error, MORAINE_ERROR_IO, "the hub answers %ld for %s: %s", status, what, remedy);
}

/* In RateLimit: "resolvers";r=0;t=200, no request remains for 200 s. -1 if the parameter is absent. */
static double rate_limit_parameter(const char *header, char name) {
    for (const char *at = header; (at = strchr(at, ';'));) {
        at += 1 + strspn(at + 1, " ");
        if (*at == name && at[1 + strspn(at + 1, " ")] == '=')
            return (double)strtoll(strchr(at, '=') + 1, NULL, 10);
    }
    return -1;
}

mr_retry mr_request_retry(const mr_request *request, const mr_hub_source *source, CURLcode result,
                          uint32_t failures, bool answered) {
    const long status = mr_request_status(request);
    const char *limit = request->headers.rate_limit;
    const bool limited =
        status == 429 && rate_limit_parameter(limit, 'r') == 0 && rate_limit_parameter(limit, 't') >= 0;
    curl_off_t retry_after = 0;
    curl_easy_getinfo(request->handle, CURLINFO_RETRY_AFTER, &retry_after);
    const double wait = limited ? rate_limit_parameter(limit, 't') + 1 : (double)retry_after;
    mr_retry retry = {
        .pause = fmax(fmin(ldexp(FIRST_BACKOFF, (int)failures), MAX_BACKOFF), fmin(wait, MAX_WAIT)),
        .asked = wait > 0,
        .remedy = result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE
                      ? "install the system's CA certificates, or name a bundle in SSL_CERT_FILE"
                      : "check the network",
        .give_up = failures >= (answered ? source->retries : MR_MIN(source->retries, UNANSWERED_RETRIES))};
    if (limited)
        snprintf(retry.reason, sizeof retry.reason, "the hub's rate limit is reached%s",
                 source->token[0] ? "" : " (it is higher with HF_TOKEN)");
    else if (is_signature_refused(request))
        snprintf(retry.reason, sizeof retry.reason, "the hub's storage answers 403 to a signed address");
    else if (status >= 400)
        snprintf(retry.reason, sizeof retry.reason, "the hub answers %ld%s", status,
                 status == 429 ? ", too many requests" : "");
    else
        snprintf(retry.reason, sizeof retry.reason, "%s",
                 result == CURLE_OK    ? "the hub's answer ends early"
                 : request->problem[0] ? request->problem
                                       : curl_easy_strerror(result));
    return retry;
}

/* ---- Small bodies ---- */

typedef struct attempt {
    mr_request request;
    const mr_hub_get *get;
    const moraine_options *callbacks;
    uint64_t seen; /* of the body */
    size_t full;   /* the buffer's length once all that is wanted is there */
    moraine_error fatal;
} attempt;

/* A hub that ignores the range sends the whole file, of which the wanted part is taken. */
static size_t on_body(char *bytes, size_t unit, size_t count, void *user) {
    attempt *a = user;
    const long status = mr_request_status(&a->request);
    if (status != 200 && status != 206)
        return 0;
    const uint64_t unwanted = status == 200 ? a->get->first - MR_MIN(a->seen, a->get->first) : 0;
    mr_text text = mr_text_skip((mr_text){bytes, unit * count}, MR_MIN(unwanted, unit * count));
    const size_t room = a->full - a->get->body->length;
    a->seen += unit * count;
    mr_buffer_append(a->get->body, (mr_text){text.data, MR_MIN(text.length, room)});
    if (a->get->body->failed)
        (void)mr_fail_memory(&a->fatal, a->get->what);
    else if (text.length > room && !a->get->end)
        mr_error_set(&a->fatal, MORAINE_ERROR_FORMAT, "%s is too long: check HF_ENDPOINT and any proxy",
                     a->get->what);
    return a->fatal.status || text.length > room ? 0 : unit * count;
}

static int must_abort(void *user, curl_off_t b, curl_off_t c, curl_off_t d, curl_off_t e) {
    attempt *a = user;
    (void)b, (void)c, (void)d, (void)e;
    return mr_progress(a->callbacks, "Waiting", 0, 0, &a->fatal) != MORAINE_OK;
}

static CURLcode perform(attempt *a, const mr_hub_source *source) {
    char range[48];
    snprintf(range, sizeof range, "%" PRIu64 "-%" PRIu64, a->get->first, a->get->end - 1);
    CURL *handle = a->request.handle;
    mr_request_configure(&a->request, source, a->get->url, a->get->end ? range : NULL);
    curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(handle, CURLOPT_WRITEDATA, a);
    curl_easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);
    curl_easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, must_abort);
    curl_easy_setopt(handle, CURLOPT_XFERINFODATA, a);
    return curl_easy_perform(handle);
}

static moraine_status fetch(CURL *handle, const mr_hub_source *source, mr_hub_get *get,
                            const moraine_options *callbacks, moraine_error *error) {
    const size_t start = get->body->length, full = start + (get->end ? get->end - get->first : MAX_BODY);
    bool answered = false;
    for (uint32_t failures = 0;; failures++) {
        attempt a = {.request = {.handle = handle}, .get = get, .callbacks = callbacks, .full = full};
        get->body->length = start;
        const CURLcode result = perform(&a, source);
        const long status = mr_request_status(&a.request);
        get->headers = a.request.headers;
        if (a.fatal.status)
            return mr_fail(error, a.fatal.status, "%s", a.fatal.message);
        if (get->end ? get->body->length == full : status == 200 && result == CURLE_OK)
            return MORAINE_OK;
        if (mr_request_is_refused(&a.request, result))
            return mr_request_refusal(&a.request, source, get->what, error);
        answered |= status != 0;
        const mr_retry retry = mr_request_retry(&a.request, source, result, failures, answered);
        if (retry.give_up)
            return mr_fail(error, MORAINE_ERROR_IO, "cannot read %s: %s; %s", get->what, retry.reason,
                           retry.remedy);
        if (retry.pause >= 1)
            mr_notice(callbacks, "%s; trying again in %.0f s", retry.reason, retry.pause);
        for (const double until = mr_seconds() + retry.pause; mr_seconds() < until; mr_sleep(POLL_SECONDS))
            MR_TRY(mr_progress(callbacks, "Waiting", 0, 0, error));
    }
}

moraine_status mr_hub_fetch(const mr_hub_source *source, mr_hub_get *get, const moraine_options *callbacks,
                            moraine_error *error) {
    if (curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK)
        return mr_fail(error, MORAINE_ERROR_IO, "libcurl cannot start");
    CURL *handle = curl_easy_init();
    const moraine_status status =
        handle ? fetch(handle, source, get, callbacks, error) : mr_fail_memory(error, "a connection");
    curl_easy_cleanup(handle);
    curl_global_cleanup();
    return status;
}
