/* The log's queue of lines. */
#include "server/log.h"

#include "base/os.h"

#include <stdarg.h>
#include <stdio.h>

enum { MAX_BACKLOG = 256 << 10, QUIET_SECONDS = 10 };

void mr_log_init(mr_log *log) {
    *log = (mr_log){0};
    pthread_mutex_init(&log->lock, NULL);
    pthread_cond_init(&log->changed, NULL);
}

void mr_log_free(mr_log *log) {
    pthread_mutex_destroy(&log->lock);
    pthread_cond_destroy(&log->changed);
    mr_buffer_free(&log->lines);
}

__attribute__((format(printf, 2, 0))) static void add(mr_log *log, const char *format, va_list arguments) {
    char line[2 * sizeof(moraine_error)];
    vsnprintf(line, sizeof line, format, arguments);
    pthread_mutex_lock(&log->lock);
    size_t before = log->lines.length;
    if (before < MAX_BACKLOG)
        mr_buffer_append(&log->lines, (mr_text){line, strlen(line) + 1});
    log->dropped += log->lines.length == before;
    pthread_mutex_unlock(&log->lock);
    pthread_cond_signal(&log->changed);
}

void mr_log_add(mr_log *log, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    add(log, format, arguments);
    va_end(arguments);
}

void mr_log_add_throttled(mr_log *log, mr_throttle *throttle, const char *format, ...) {
    const double now = mr_seconds();
    if (now < throttle->quiet_until)
        return;
    throttle->quiet_until = now + QUIET_SECONDS;
    va_list arguments;
    va_start(arguments, format);
    add(log, format, arguments);
    va_end(arguments);
}

void mr_log_print(mr_log *log, void (*print)(void *user, const char *line), void *user) {
    for (bool ended = false; !ended;) {
        pthread_mutex_lock(&log->lock);
        while (!log->lines.length && !log->dropped && !log->ended)
            pthread_cond_wait(&log->changed, &log->lock);
        mr_buffer lines = log->lines;
        size_t dropped = log->dropped;
        ended = log->ended;
        log->lines = (mr_buffer){0};
        log->dropped = 0;
        pthread_mutex_unlock(&log->lock);

        for (size_t at = 0; at < lines.length; at += strlen(lines.data + at) + 1)
            print(user, lines.data + at);
        mr_buffer_free(&lines);
        if (dropped) {
            char line[96];
            snprintf(line, sizeof line, "%zu lines were dropped, as the log was not being read", dropped);
            print(user, line);
        }
    }
}

void mr_log_end(mr_log *log) {
    pthread_mutex_lock(&log->lock);
    log->ended = true;
    pthread_cond_signal(&log->changed);
    pthread_mutex_unlock(&log->lock);
}
