#include "cli/files.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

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

moraine_status mr_input_drop_mark(const char *name, mr_buffer *contents, moraine_error *error) {
    const mr_text text = mr_buffer_text(contents), mark = mr_text_of("\xef\xbb\xbf");
    if (mr_text_starts(text, mr_text_of("\xff\xfe")) || mr_text_starts(text, mr_text_of("\xfe\xff")))
        return mr_fail(error, MORAINE_ERROR_FORMAT, "%s is in UTF-16: save it as UTF-8", name);
    if (mr_text_starts(text, mark)) {
        contents->length -= mark.length;
        memmove(contents->data, contents->data + mark.length, contents->length);
    }
    return MORAINE_OK;
}

static moraine_status read_stream(FILE *stream, const char *name, mr_buffer *contents, moraine_error *error) {
    char block[1 << 16];
    while (!feof(stream)) {
        size_t count = fread(block, 1, sizeof block, stream);
        if (ferror(stream))
            return mr_fail(error, MORAINE_ERROR_IO, "cannot read %s: %s", name, strerror(errno));
        MR_TRY(mr_input_check_size(name, contents->length + count, error));
        mr_buffer_append(contents, (mr_text){block, count});
        if (contents->failed)
            break;
    }
    MR_TRY(mr_input_drop_mark(name, contents, error));
    mr_buffer_append(contents, (mr_text){"", 1});
    if (contents->failed)
        return mr_fail_memory(error, name);
    contents->length--;
    return MORAINE_OK;
}

moraine_status mr_input_read(const char *path, mr_buffer *contents, moraine_error *error) {
    if (is_standard(path))
        return read_stream(stdin, mr_input_name(path), contents, error);
    FILE *stream = fopen(path, "rb");
    if (!stream)
        return mr_fail(error, MORAINE_ERROR_IO, "cannot open %s: %s", path, strerror(errno));
    moraine_status status = read_stream(stream, path, contents, error);
    fclose(stream);
    return status;
}

moraine_status mr_input_prompt(const mr_settings *settings, mr_buffer *prompt, moraine_error *error) {
    if (!settings->prompt)
        return mr_input_read(settings->prompt_file ? settings->prompt_file : "-", prompt, error);
    mr_buffer_add(prompt, settings->prompt);
    return prompt->failed ? mr_fail_memory(error, "the prompt") : MORAINE_OK;
}

/* NULL with errno on failure. */
static FILE *open_partial(mr_output *output) {
    output->target = realpath(output->path, NULL); /* replace the file behind a link, not the link */
    if (!output->target)
        output->target = strdup(output->path);
    if (!output->target || asprintf(&output->partial, "%s.%ld.partial", output->target, (long)getpid()) < 0) {
        output->partial = NULL;
        return NULL;
    }
    return fopen(output->partial, "wbx");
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
    struct stat file;
    if (is_standard(path) || !strcmp(path, "/dev/stdout"))
        output->stream = stdout;
    else if (stat(path, &file) == 0 && !S_ISREG(file.st_mode))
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
        if (outcome == MORAINE_OK && !output->write_errno && rename(output->partial, output->target) != 0)
            output->write_errno = errno;
        if (outcome != MORAINE_OK || output->write_errno)
            remove(output->partial);
    }
    return release(output, outcome, error);
}
