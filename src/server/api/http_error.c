/* From the library's errors to HTTP statuses, and from those to each API's error types. */
#include "server/api/http_error.h"

#include "base/numbers.h"
#include "json/json.h"

#include <stdarg.h>
#include <stdio.h>

typedef struct kind {
    unsigned status;
    const char *openai, *anthropic;
} kind;

static const kind kinds[] = {
    {400, "invalid_request_error", "invalid_request_error"},
    {401, "authentication_error", "authentication_error"},
    {403, "permission_error", "permission_error"},
    {404, "not_found_error", "not_found_error"},
    {413, "invalid_request_error", "request_too_large"},
    {429, "rate_limit_error", "rate_limit_error"},
    {500, "server_error", "api_error"},
    {501, "not_supported_error", "invalid_request_error"},
    {503, "unavailable_error", "overloaded_error"},
};

static const kind *kind_of(const mr_http_error *http_error) {
    for (size_t i = 0; i < MR_COUNT(kinds); i++)
        if (kinds[i].status == http_error->status)
            return &kinds[i];
    return &kinds[0];
}

void mr_http_error_set(mr_http_error *http_error, unsigned status, const char *code, const char *format,
                       ...) {
    if (http_error->status)
        return;
    http_error->status = status;
    http_error->code = code;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(http_error->message, sizeof http_error->message, format, arguments);
    va_end(arguments);
}

void mr_http_error_memory(mr_http_error *http_error) {
    moraine_error error;
    mr_http_error_check(http_error, mr_fail_memory(&error, "this request"), &error);
}

void mr_http_error_disconnected(mr_http_error *http_error) {
    mr_http_error_set(http_error, 499, "cancelled",
                      "the request was cancelled, as its connection was closed");
}

bool mr_http_error_check(mr_http_error *http_error, moraine_status status, const moraine_error *error) {
    if (status == MORAINE_ERROR_ARGUMENT || status == MORAINE_ERROR_UNSUPPORTED)
        mr_http_error_set(http_error, 400, NULL, "%s", error->message);
    else if (status == MORAINE_ERROR_CONTEXT)
        mr_http_error_set(http_error, 400, "context_length_exceeded", "%s", error->message);
    else if (status == MORAINE_ERROR_MEMORY)
        mr_http_error_set(http_error, 503, "out_of_memory", "%s", error->message);
    else if (status == MORAINE_CANCELLED)
        mr_http_error_set(http_error, 503, "stopping", "%s", error->message);
    else if (status != MORAINE_OK)
        mr_http_error_set(http_error, 500, NULL, "%s", error->message);
    return !http_error->status;
}

void mr_http_error_put_openai(const mr_http_error *http_error, mr_buffer *out) {
    MR_PUT(out, "{'error':{'message':?,'type':?,'param':?,'code':?}}", http_error->message,
           kind_of(http_error)->openai, http_error->field[0] ? http_error->field : NULL, http_error->code);
}

void mr_http_error_put_anthropic(const mr_http_error *http_error, mr_buffer *out) {
    MR_PUT(out, "{'type':'error','error':{'type':?,'message':?}}", kind_of(http_error)->anthropic,
           http_error->message);
}
