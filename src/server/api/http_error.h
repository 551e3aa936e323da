/* An HTTP error, and its JSON body in OpenAI's form and in Anthropic's. */
#ifndef MR_SERVER_API_HTTP_ERROR_H
#define MR_SERVER_API_HTTP_ERROR_H

#include "base/text.h"

/* Start from all zeros. The first error is kept, so a reader of many fields checks once, at the end. */
typedef struct mr_http_error {
    unsigned status;  /* 0 while there is no error */
    const char *code; /* for programs; may be NULL */
    char field[128];  /* may be empty */
    char message[sizeof(moraine_error) + 256];
} mr_http_error;

void mr_http_error_set(mr_http_error *http_error, unsigned status, const char *code, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
void mr_http_error_memory(mr_http_error *http_error);
void mr_http_error_disconnected(mr_http_error *http_error);
/* Records a failure of the library, if `status` is one. Returns whether all is still well. */
bool mr_http_error_check(mr_http_error *http_error, moraine_status status, const moraine_error *error);

void mr_http_error_put_openai(const mr_http_error *http_error, mr_buffer *out);
void mr_http_error_put_anthropic(const mr_http_error *http_error, mr_buffer *out);

#endif
