/* The files that options name. The name "-" is standard input or output. */
#ifndef MR_CLI_IO_FILES_H
#define MR_CLI_IO_FILES_H

#include "base/numbers.h"
#include "base/text.h"

#include <stdio.h>

#define MR_MAX_INPUT (256 * MR_MIB) /* far beyond any context; it stops a device that never ends */

/* The name of the input `path` in messages. */
const char *mr_input_name(const char *path);
moraine_status mr_input_check_size(const char *name, size_t bytes, moraine_error *error);
/* The length of the longest prefix that is valid UTF-8. */
size_t mr_input_utf8_length(mr_text text);
/* Refuses what is not UTF-8, and drops the byte-order mark that some editors put before it. */
moraine_status mr_input_check_text(const char *name, mr_buffer *contents, moraine_error *error);
/* Fills an empty buffer with a file. A zero byte follows the contents, outside their length. */
moraine_status mr_input_read_bytes(const char *path, mr_buffer *contents, moraine_error *error);
/* The same, for text. */
moraine_status mr_input_read(const char *path, mr_buffer *contents, moraine_error *error);
/* Fills an empty buffer with whatever is piped in, then a blank line if both have text, then `text`. */
moraine_status mr_input_after_piped(mr_text text, mr_buffer *prompt, moraine_error *error);
/* Fails if text is piped in although `option` gives the whole prompt. */
moraine_status mr_input_refuse_piped(const char *option, moraine_error *error);

/* An output file, written under a temporary name and renamed once complete. Pipes and devices are written
 * directly. */
typedef struct mr_output {
    const char *path;
    char *target, *partial; /* NULL when written directly */
    FILE *stream;
    int write_errno;
} mr_output;

moraine_status mr_output_open(mr_output *output, const char *path, moraine_error *error);
/* False once a write has failed; mr_output_close then says why. */
bool mr_output_write(mr_output *output, const void *bytes, size_t count);
/* Keeps the file if `outcome` is MORAINE_OK and every write succeeded, and otherwise leaves what was there
 * before. Returns the failure of a write, else `outcome`. */
moraine_status mr_output_close(mr_output *output, moraine_status outcome, moraine_error *error);

#endif
