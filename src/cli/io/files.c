/* Reads input files and piped text, and writes output files atomically. */
#include "cli/io/files.h"

#include "base/os_console.h"
#include "base/os_disk.h"
#include "base/os_process.h"
#include "cli/io/console.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <utf8proc.h>

#define QUIET_SECONDS 2.0 /* after which a silent pipe gets a notice */

static bool is_standard(const char *path) {
    return !strcmp(path, "-");
}

const char *mr_input_name(const char *path) {
    return is_standard(path) ? "standard input" : path;
}

moraine_status mr_input_check_size(const char *name, size_t bytes, moraine_error *error) {
    if (bytes > MR_MAX_INPUT)
        return mr_fail(error, MORAINE_ERROR_IO, "%s is larger than %d MiB", name,
                       (int)(MR_MAX_INPUT / MR_MIB));
    return MORAINE_OK;
}

size_t mr_input_utf8_length(mr_text text) {
    size_t at = 0;
    for (utf8proc_int32_t code; at < text.length;) {
        const utf8proc_ssize_t size =
            utf8proc_iterate((const uint8_t *)text.data + at, (utf8proc_ssize_t)(text.length - at), &code);
        if (size < 0)
            break;
        at += (size_t)size;
    }
    return at;
}

moraine_status mr_input_check_text(const char *name, mr_buffer *contents, moraine_error *error) {
    const mr_text text = mr_buffer_text(contents), bom = mr_text_of("\xef\xbb\xbf");
    const size_t valid = mr_input_utf8_length(text);
    if (valid < text.length) {
        size_t line = 1;
        for (size_t i = 0; i < valid; i++)
            line += text.data[i] == '\n';
        return mr_fail(
            error, MORAINE_ERROR_FORMAT,
            "%s, line %zu: the text is not in UTF-8, but perhaps in a code page or UTF-16: save it as UTF-8",
            name, line);
    }
    if (mr_text_starts(text, bom)) {
        contents->length -= bom.length;
        memmove(contents->data, contents->data + bom.length, contents->length);
        contents->data[contents->length] = '\0';
    }
    return MORAINE_OK;
}

/* Reads up to one line from the terminal. Sets `*ended` at the end of input, or on an error. */
static size_t read_typed(char *block, size_t size, bool *ended) {
    size_t count = 0;
    for (int byte = 0; count < size && byte != '\n' && !(*ended = (byte = mr_stdin_byte()) == EOF);)
        block[count++] = (char)byte;
    return count;
}

static moraine_status read_stream(FILE *stream, const char *name, mr_buffer *contents, moraine_error *error) {
    char block[1 << 16];
    const bool typed = stream == stdin && mr_stream_is_terminal(stdin);
    for (bool ended = false; !ended && !feof(stream);) {
        size_t count =
            typed ? read_typed(block, sizeof block, &ended) : fread(block, 1, sizeof block, stream);
        if (ferror(stream))
            return mr_fail(error, MORAINE_ERROR_IO, "cannot read %s: %s", name, strerror(errno));
        MR_TRY(mr_input_check_size(name, contents->length + count, error));
        mr_buffer_append(contents, (mr_text){block, count});
        if (contents->failed)
            break;
    }
    mr_buffer_append(contents, (mr_text){"", 1});
    if (contents->failed)
        return mr_fail_memory(error, name);
    contents->length--;
    return MORAINE_OK;
}

moraine_status mr_input_read_bytes(const char *path, mr_buffer *contents, moraine_error *error) {
    if (is_standard(path) || !strcmp(path, "/dev/stdin") || !strcmp(path, "/dev/fd/0")) {
        if (feof(stdin) && !mr_stream_is_terminal(stdin))
            return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                           "two options take standard input: give one of them a file");
        return read_stream(stdin, mr_input_name(path), contents, error);
    }
    FILE *stream = fopen(path, "rb");
    if (!stream)
        return mr_fail(error, MORAINE_ERROR_IO, "cannot open %s: %s", path, strerror(errno));
    moraine_status status = read_stream(stream, path, contents, error);
    fclose(stream);
    return status;
}

moraine_status mr_input_read(const char *path, mr_buffer *contents, moraine_error *error) {
    MR_TRY(mr_input_read_bytes(path, contents, error));
    return mr_input_check_text(mr_input_name(path), contents, error);
}

/* ---- Piped text ---- */

typedef struct pipe_wait {
    pthread_mutex_t mutex;
    pthread_cond_t ended;
    bool over;
} pipe_wait;

static void *warn_of_silence(void *user) {
    pipe_wait *w = user;
    const double deadline = mr_seconds() + QUIET_SECONDS;
    pthread_mutex_lock(&w->mutex);
    while (!w->over && mr_seconds() < deadline)
        mr_cond_wait_for(&w->ended, &w->mutex, MR_MAX(deadline - mr_seconds(), 0));
    if (!w->over)
        mr_console_note(
            "moraine: waiting for text on standard input; if none is to come, close it or redirect "
            "it from the null device");
    pthread_mutex_unlock(&w->mutex);
    return NULL;
}

/* Waits for a first byte, and leaves it to be read. Under nohup, standard input is not open for reading. */
static bool is_text_piped(void) {
    if (mr_stream_is_terminal(stdin) || feof(stdin))
        return false;
    pipe_wait w = {.mutex = PTHREAD_MUTEX_INITIALIZER};
    mr_cond_init(&w.ended);
    pthread_t thread;
    const bool started = pthread_create(&thread, NULL, warn_of_silence, &w) == 0;
    const bool none = ungetc(getc(stdin), stdin) == EOF && (feof(stdin) || errno == EBADF);
    pthread_mutex_lock(&w.mutex);
    w.over = true;
    pthread_cond_signal(&w.ended);
    pthread_mutex_unlock(&w.mutex);
    if (started)
        pthread_join(thread, NULL);
    pthread_cond_destroy(&w.ended);
    pthread_mutex_destroy(&w.mutex);
    return !none;
}

moraine_status mr_input_after_piped(mr_text text, mr_buffer *prompt, moraine_error *error) {
    if (is_text_piped())
        MR_TRY(mr_input_read("-", prompt, error));
    if (prompt->length && text.length)
        mr_buffer_add(prompt, prompt->data[prompt->length - 1] == '\n' ? "\n" : "\n\n");
    mr_buffer_append(prompt, text);
    return prompt->failed ? mr_fail_memory(error, "the prompt") : MORAINE_OK;
}

moraine_status mr_input_refuse_piped(const char *option, moraine_error *error) {
    if (is_text_piped())
        return mr_fail(
            error, MORAINE_ERROR_ARGUMENT,
            "%s is the whole prompt, so the text on standard input would be dropped: pipe nothing in",
            option);
    return MORAINE_OK;
}

/* ---- Output ---- */

/* NULL with errno on failure. */
static FILE *open_partial(mr_output *output) {
    const mr_path resolved = mr_path_resolve(output->path); /* replace the file behind a link, not the link */
    const char *target = resolved.text[0] ? resolved.text : output->path;
    output->target = strdup(target);
    output->partial = strdup(mr_path_of("%s.%" PRIu32 ".partial", target, mr_process_id()).text);
    return output->target && output->partial ? fopen(output->partial, "wbx") : NULL;
}

static moraine_status release(mr_output *output, moraine_status outcome, moraine_error *error) {
    free(output->target);
    free(output->partial);
    if (!output->write_errno)
        return outcome;
    return mr_fail(error, MORAINE_ERROR_IO, "cannot write to %s: %s",
                   is_standard(output->path) ? "standard output" : output->path,
                   strerror(output->write_errno));
}

moraine_status mr_output_open(mr_output *output, const char *path, moraine_error *error) {
    *output = (mr_output){.path = path};
    mr_path_facts file;
    if (is_standard(path) || !strcmp(path, "/dev/stdout"))
        output->stream = stdout;
    else if (mr_path_examine(path, &file) && !file.regular)
        output->stream = fopen(path, "wb");
    else
        output->stream = open_partial(output);
    if (output->stream)
        return MORAINE_OK;
    output->write_errno = errno;
    return release(output, MORAINE_ERROR_IO, error);
}

bool mr_output_write(mr_output *output, const void *bytes, size_t count) {
    if (!output->write_errno && fwrite(bytes, 1, count, output->stream) != count)
        output->write_errno = errno;
    return !output->write_errno;
}

moraine_status mr_output_close(mr_output *output, moraine_status outcome, moraine_error *error) {
    if ((output->stream == stdout ? fflush(stdout) : fclose(output->stream)) != 0 && !output->write_errno)
        output->write_errno = errno;
    if (output->partial) {
        if (outcome == MORAINE_OK && !output->write_errno && !mr_path_rename(output->partial, output->target))
            output->write_errno = errno;
        if (outcome != MORAINE_OK || output->write_errno)
            remove(output->partial);
    }
    return release(output, outcome, error);
}
