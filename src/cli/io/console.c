/* Sanitised output, notices and the progress bar. */
#include "cli/io/console.h"

#include "base/numbers.h"
#include "base/os.h"
#include "base/os_console.h"

#include <errno.h>
#include <stdarg.h>

static bool interactive;
static int output_errno; /* of the first write to standard output that failed */

static struct {
    char stage[64]; /* empty while nothing is shown */
    double shown_at;
} progress;

moraine_status mr_console_open(moraine_error *error) {
    MR_TRY(mr_streams_prepare(error));
    interactive = mr_stream_takes_escapes(stderr);
    return MORAINE_OK;
}

bool mr_console_is_interactive(void) {
    return interactive;
}

moraine_status mr_console_flush(moraine_error *error) {
    if ((fflush(stdout) != 0 || ferror(stdout)) && !output_errno)
        output_errno = errno ? errno : EIO;
    if (output_errno)
        return mr_fail(error, MORAINE_ERROR_IO, "cannot write to standard output: %s",
                       strerror(output_errno));
    return MORAINE_OK;
}

static bool is_printable(int32_t code, FILE *stream) {
    if (code == '\r')
        return !mr_stream_is_terminal(stream);
    return code == '\n' || code == '\t' || (code >= ' ' && code < 0x7f) || code >= 0xa0;
}

void mr_console_write(FILE *stream, mr_text text) {
    size_t written = 0;
    for (size_t at = 0; at < text.length;) {
        int32_t code;
        size_t size = mr_utf8_next(mr_text_skip(text, at), &code);
        if (!is_printable(code, stream)) {
            const char symbol[] = {'\xe2', '\x90', (char)(0x80 + code), 0}; /* U+2400 onward */
            mr_stream_write(stream, text.data + written, at - written);
            mr_stream_write(stream, code >= 0 && code < ' ' ? symbol : MR_UTF8_REPLACEMENT, 3);
            written = at + size;
        }
        at += size;
    }
    if (written < text.length)
        mr_stream_write(stream, text.data + written, text.length - written);
}

moraine_status mr_console_print_json(mr_buffer *json, moraine_error *error) {
    mr_buffer_add(json, "\n");
    const bool failed = json->failed;
    if (!failed)
        mr_console_write(stdout, mr_buffer_text(json));
    mr_buffer_free(json);
    *json = (mr_buffer){0};
    return failed ? mr_fail_memory(error, "the report") : mr_console_flush(error);
}

void mr_console_note(const char *format, ...) {
    char line[2 * sizeof(moraine_error)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    mr_progress_end();
    mr_console_write(stderr, mr_text_of(line));
    fputc('\n', stderr);
}

static void draw_bar(const char *stage, double share) {
    static const char full[] = "########################", empty[] = "........................";
    int width = sizeof full - 1, filled = (int)(share * width);
    char line[128];
    snprintf(line, sizeof line, "%3d%% [%.*s%.*s] %s", (int)(share * 100), filled, full, width - filled,
             empty, stage);
    /* A line that wraps could not be redrawn. */
    const int columns = mr_stream_columns(stderr);
    fprintf(stderr, "\r%.*s\033[K", (columns ? columns : 80) - 1, line);
}

void mr_progress_show(const char *stage, uint64_t done, uint64_t total) {
    double now = mr_seconds(), pause = interactive ? 0.1 : 5;
    if (!strncmp(stage, progress.stage, sizeof progress.stage - 1) && now - progress.shown_at < pause)
        return;
    snprintf(progress.stage, sizeof progress.stage, "%s", stage);
    progress.shown_at = now;
    double share = done < total ? (double)done / (double)total : 1;
    if (interactive)
        draw_bar(progress.stage, share);
    else
        fprintf(stderr, "%s: %d%%\n", progress.stage, (int)(share * 100));
}

void mr_progress_end(void) {
    if (interactive && progress.stage[0])
        fputs("\r\033[K", stderr);
    progress.stage[0] = 0;
}

mr_size_text mr_format_size(uint64_t bytes) {
    mr_size_text size;
    uint64_t unit = bytes >= MR_GIB ? MR_GIB : bytes >= MR_MIB ? MR_MIB : 1024;
    snprintf(size.text, sizeof size.text, "%.*f %ciB", unit == MR_GIB ? 2 : 1, (double)bytes / (double)unit,
             unit == MR_GIB   ? 'G'
             : unit == MR_MIB ? 'M'
                              : 'K');
    return size;
}
