/* Calls the caller's notice and progress callbacks. */
#include "base/callbacks.h"

#include <stdarg.h>
#include <stdio.h>

void mr_notice(const moraine_options *callbacks, const char *format, ...) {
    if (!callbacks || !callbacks->notice)
        return;
    char message[2 * sizeof(moraine_error)]; /* a notice may quote an error */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    callbacks->notice(callbacks->user, message);
}

moraine_status mr_progress(const moraine_options *callbacks, const char *stage, uint64_t done, uint64_t total,
                           moraine_error *error) {
    if (callbacks && callbacks->progress && !callbacks->progress(callbacks->user, stage, done, total))
        return mr_fail(error, MORAINE_CANCELLED, "loading was cancelled");
    return MORAINE_OK;
}
