/* Reporting failures: a status and a message, never a print or an exit. */
#ifndef MR_BASE_ERROR_H
#define MR_BASE_ERROR_H

#include "moraine.h"

/* Records a failure in `error`, which may be NULL. */
void mr_error_set(moraine_error *error, moraine_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Records a failure and evaluates to its status. A macro, so that analysers see that it is never MORAINE_OK.
 */
#define mr_fail(error, status, ...) (mr_error_set(error, status, __VA_ARGS__), (status))

#define mr_fail_memory(error, what)                                                                          \
    mr_fail(error, MORAINE_ERROR_MEMORY, "out of RAM for %s: close other programs and try again", what)

/* Returns from the calling function if `call` fails. */
#define MR_TRY(call)                                                                                         \
    do {                                                                                                     \
        moraine_status mr_try_status = (call);                                                               \
        if (mr_try_status != MORAINE_OK)                                                                     \
            return mr_try_status;                                                                            \
    } while (0)

#endif
