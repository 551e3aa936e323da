/* The log: any thread adds lines without waiting for the terminal, and one thread prints them. If that falls
 * far behind, lines are dropped and counted. */
#ifndef MR_SERVER_LOG_H
#define MR_SERVER_LOG_H

#include "base/text.h"

#include <pthread.h>

/* The fields are private. */
typedef struct mr_log {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    mr_buffer lines; /* each ends with a zero byte */
    size_t dropped;
    bool ended;
} mr_log;

/* Keeps one kind of line rare. Start from zeros; the caller's own lock guards it. */
typedef struct mr_throttle {
    double quiet_until;
} mr_throttle;

void mr_log_init(mr_log *log);
void mr_log_free(mr_log *log);
void mr_log_add(mr_log *log, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Adds nothing if the throttle has let a line through in the last ten seconds. */
void mr_log_add_throttled(mr_log *log, mr_throttle *throttle, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Prints lines as they come, until the log has ended. After that, a call prints what has been added since. */
void mr_log_print(mr_log *log, void (*print)(void *user, const char *line), void *user);
void mr_log_end(mr_log *log);

#endif
