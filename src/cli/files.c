#include "cli/files.h"

#include "base/os_console.h"
#include "base/os_disk.h"
#include "base/os_process.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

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

/* Stops after a line. `*ended` also tells of a failure. */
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
