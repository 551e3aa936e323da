#include "server/http_error.h"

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

static const kind *kind_of(const mr_http_error *fault) {
    for (size_t i = 0; i < MR_COUNT(kinds); i++)
        if (kinds[i].status == fault->status)
            return &kinds[i];
    return &kinds[0];
}

void mr_http_error_set(mr_http_error *fault, unsigned status, const char *code, const char *format, ...) {
    if (fault->status)
        return;
    fault->status = status;
    fault->code = code;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fault->message, sizeof fault->message, format, arguments);
    va_end(arguments);
}

void mr_http_error_memory(mr_http_error *fault) {
    moraine_error error;
    mr_http_error_check(fault, mr_fail_memory(&error, "this request"), &error);
}

void mr_http_error_disconnected(mr_http_error *fault) {
    mr_http_error_set(fault, 499, "cancelled", "the request was cancelled, as its connection was closed");
}

bool mr_http_error_check(mr_http_error *fault, moraine_status status, const moraine_error *error) {
    if (status == MORAINE_ERROR_ARGUMENT || status == MORAINE_ERROR_UNSUPPORTED)
        mr_http_error_set(fault, 400, NULL, "%s", error->message);
    else if (status == MORAINE_ERROR_CONTEXT)
        mr_http_error_set(fault, 400, "context_length_exceeded", "%s", error->message);
    else if (status == MORAINE_ERROR_MEMORY)
        mr_http_error_set(fault, 503, "out_of_memory", "%s", error->message);
    else if (status == MORAINE_CANCELLED)
        mr_http_error_set(fault, 503, "stopping", "%s", error->message);
    else if (status != MORAINE_OK)
        mr_http_error_set(fault, 500, NULL, "%s", error->message);
    return !fault->status;
}

void mr_http_error_put_openai(const mr_http_error *fault, mr_buffer *out) {
    MR_PUT(out, "{'error':{'message':?,'type':?,'param':?,'code':?}}", fault->message, kind_of(fault)->openai,
           fault->field[0] ? fault->field : NULL, fault->code);
}

void mr_http_error_put_anthropic(const mr_http_error *fault, mr_buffer *out) {
    MR_PUT(out, "{'type':'error','error':{'type':?,'message':?}}", kind_of(fault)->anthropic, fault->message);
}
