/* What all requests to the Hub share: libcurl's options, the response's headers, and what a failure means. */
#ifndef MR_HUB_REQUEST_H
#define MR_HUB_REQUEST_H

#include "base/text.h"
#include "hub/catalog.h"
#include "hub/source.h"

#include <curl/curl.h>

/* Of the last response, after any redirects. Empty if absent. */
typedef struct mr_hub_headers {
    char content_range[96], rate_limit[128], error_code[64], link[2048];
} mr_hub_headers;

/* Start from all zeros and a handle. Must not move after mr_request_configure. */
typedef struct mr_request {
    CURL *handle;
    mr_hub_headers headers;
    char problem[CURL_ERROR_SIZE];
} mr_request;

typedef struct mr_url {
    char text[4096];
} mr_url;

mr_url mr_hub_file_url(const mr_hub_source *source, const mr_hub_file *file);

/* `range` is "FIRST-LAST", or NULL. The caller sets the write function. */
void mr_request_configure(mr_request *request, const mr_hub_source *source, const char *url,
                          const char *range);
/* 0 before any response. */
long mr_request_status(const mr_request *request);
/* Whether a request that ended with `result` would fail again in the same way. */
bool mr_request_is_refused(const mr_request *request, CURLcode result);
/* Fails with the cause of a refusal and its remedy. `what` names what was asked for. */
moraine_status mr_request_refusal(const mr_request *request, const mr_hub_source *source, const char *what,
                                  moraine_error *error);

typedef struct mr_retry {
    double pause; /* in seconds */
    bool asked;   /* the hub has said how long to wait */
    bool give_up;
    char reason[CURL_ERROR_SIZE];
    const char *remedy; /* after giving up */
} mr_retry;

/* How to go on after a failure that is no refusal, and that follows `failures` others. `answered` says
 * whether the hub has ever responded. */
mr_retry mr_request_retry(const mr_request *request, const mr_hub_source *source, CURLcode result,
                          uint32_t failures, bool answered);

/* A GET of something small, with retries. */
typedef struct mr_hub_get {
    const char *url, *what;
    uint64_t first, end; /* the bytes wanted; with `end` 0, the whole body */
    mr_buffer *body;     /* they are appended */
    mr_hub_headers headers;
} mr_hub_get;

moraine_status mr_hub_fetch(const mr_hub_source *source, mr_hub_get *get, const moraine_options *callbacks,
                            moraine_error *error);

#endif
