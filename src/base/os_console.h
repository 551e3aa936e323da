/* The operating system: what only a program may touch, namely its standard streams and its signals. */
#ifndef MR_BASE_OS_CONSOLE_H
#define MR_BASE_OS_CONSOLE_H

#include "base/error.h"

#include <stdio.h>

/* Makes the standard streams carry bytes unchanged, and a terminal show UTF-8. Fails if standard output is
 * closed. Called before any file is opened, which would take its place. */
moraine_status mr_streams_prepare(moraine_error *error);
bool mr_stream_is_terminal(FILE *stream);
/* Whether it is a terminal that understands escape sequences. */
bool mr_stream_takes_escapes(FILE *stream);
/* 0 if unknown. */
int mr_stream_columns(FILE *stream);
/* As fwrite, of whole characters. */
void mr_stream_write(FILE *stream, const char *bytes, size_t count);
/* As getc(stdin). What is typed comes as UTF-8, and its lines end in a newline alone. */
int mr_stdin_byte(void);
/* Whether the terminal has input now or within MR_PASTE_MILLISECONDS, as it has in the middle of a paste. */
bool mr_stdin_has_keys(void);
enum { MR_PASTE_MILLISECONDS = 10 };

typedef enum mr_signal {
    MR_SIGNAL_INTERRUPT, /* Ctrl-C */
    MR_SIGNAL_TERMINATE, /* SIGTERM or SIGHUP; on Windows Ctrl-Break, and twice when the window closes */
} mr_signal;

/* Makes a closed pipe or a file size limit an error of the write, not a signal. */
void mr_signals_ignore_writes(void);
/* If a mapped file can no longer be read, the process writes `message` to standard error and ends with
 * status 1. */
void mr_signals_explain_lost_files(const char *message);
/* From now on signals go to `handler`, which may use only atomics and the clock, and returns false to let an
 * interrupt kill the process. While `reading`, a signal also makes a read of standard input fail. */
void mr_signals_route(bool (*handler)(mr_signal signal), bool reading);

#endif
