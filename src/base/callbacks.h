/* Telling the caller what happens, through the callbacks of its options. Either callback may be missing, and
 * so may the options. */
#ifndef MR_BASE_CALLBACKS_H
#define MR_BASE_CALLBACKS_H

#include "base/error.h"

void mr_notice(const moraine_options *callbacks, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* MORAINE_CANCELLED if the caller wants to stop. */
moraine_status mr_progress(const moraine_options *callbacks, const char *stage, uint64_t done, uint64_t total,
                           moraine_error *error);

#endif
