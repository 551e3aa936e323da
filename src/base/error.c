/* Formats an error message. */
#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>

void mr_error_set(moraine_error *error, moraine_status status, const char *format, ...) {
    if (!error)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    error->status = status;
}
