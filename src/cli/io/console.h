/* Standard output and standard error. Text from a model or its files is written through here, which strips it
 * of terminal control sequences. */
#ifndef MR_CLI_IO_CONSOLE_H
#define MR_CLI_IO_CONSOLE_H

#include "base/text.h"

#include <stdio.h>

/* Fails if standard output is closed. Call it before opening any file, which would take that descriptor. */
moraine_status mr_console_open(moraine_error *error);
/* Whether standard error is a terminal that understands escape sequences. */
bool mr_console_is_interactive(void);
/* Fails if anything so far could not be written to standard output. */
moraine_status mr_console_flush(moraine_error *error);

/* Writes `text` with a visible stand-in for each control character but newline and tab, and for bytes that
 * are not UTF-8. A carriage return is kept too, unless `stream` is a terminal. */
void mr_console_write(FILE *stream, mr_text text);
/* Prints what --json has written to `json` as one line of standard output, and frees the buffer. */
moraine_status mr_console_print_json(mr_buffer *json, moraine_error *error);
/* Prints one line on standard error. */
void mr_console_note(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* On a terminal, one line that is redrawn; in a log, a line for each stage and then one every few seconds. */
void mr_progress_show(const char *stage, uint64_t done, uint64_t total);
/* Erases that line. */
void mr_progress_end(void);

typedef struct mr_size_text {
    char text[24];
} mr_size_text;

/* As in "11.5 GiB". */
mr_size_text mr_format_size(uint64_t bytes);

#endif
