/* The line editor: libedit where available, else plain reads. */
#include "cli/io/editor.h"

#include "base/os_console.h"
#include "cli/io/files.h"
#include "cli/io/signals.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef MR_HAVE_LIBEDIT
#include <histedit.h>
#include <langinfo.h>
#include <locale.h>
#include <unistd.h>
#endif

struct mr_editor {
    bool terminal;
    bool invalid_utf8; /* libedit was given U+FFFD for bytes of the message */
    char *prompt;
    mr_buffer message, line;
#ifdef MR_HAVE_LIBEDIT
    EditLine *edit; /* NULL off a terminal */
    History *history;
    char keys[4]; /* the bytes of an incomplete UTF-8 character */
    size_t key_count;
#endif
};

/* These return the next line with its newline, or no data if the input ends or fails. */
static mr_text read_plain_line(mr_editor *editor) {
    if (editor->terminal)
        fputs(editor->prompt, stderr);
    mr_buffer *line = &editor->line;
    line->length = 0;
    /* Not getline, which takes all RAM for a line that never ends. */
    for (int byte = 0; byte != '\n' && line->length <= MR_MAX_INPUT && !line->failed;) {
        if ((byte = mr_stdin_byte()) == EOF)
            break;
        mr_buffer_append(line, (mr_text){&(char){(char)byte}, 1});
    }
    return line->length ? mr_buffer_text(line) : (mr_text){0};
}

#ifdef MR_HAVE_LIBEDIT

static char *current_prompt(EditLine *edit) {
    mr_editor *editor = NULL;
    el_get(edit, EL_CLIENTDATA, &editor);
    return editor->prompt;
}

/* libedit's own reader drops bytes that are not UTF-8. */
static int read_key(EditLine *edit, wchar_t *key) {
    mr_editor *editor = NULL;
    el_get(edit, EL_CLIENTDATA, &editor);
    int32_t code = MR_UTF8_CUT_SHORT;
    size_t size = editor->key_count ? mr_utf8_next((mr_text){editor->keys, editor->key_count}, &code) : 0;
    while (code == MR_UTF8_CUT_SHORT) {
        const ssize_t got = read(STDIN_FILENO, editor->keys + editor->key_count, 1);
        if (got <= 0)
            return (int)got;
        size = mr_utf8_next((mr_text){editor->keys, ++editor->key_count}, &code);
    }
    editor->key_count -= size;
    memmove(editor->keys, editor->keys + size, editor->key_count);
    editor->invalid_utf8 |= code < 0;
    *key = code < 0 ? 0xfffd : code;
    return 1;
}

/* If this fails, lines are read without editing. */
static void start_editing(mr_editor *editor) {
    if (!editor->terminal || !mr_stream_is_terminal(stderr))
        return;
    /* In the C locale libedit drops every character beyond ASCII. */
    if (!setlocale(LC_CTYPE, "") || strcmp(nl_langinfo(CODESET), "UTF-8") != 0)
        setlocale(LC_CTYPE, "C.UTF-8");
    editor->history = history_init();
    editor->edit = editor->history ? el_init("moraine", stdin, stderr, stderr) : NULL;
    if (!editor->edit)
        return;
    HistEvent event;
    history(editor->history, &event, H_SETSIZE, 1000);
    history(editor->history, &event, H_SETUNIQUE, 1);
    el_set(editor->edit, EL_CLIENTDATA, editor);
    el_wset(editor->edit, EL_GETCFN, read_key);
    el_set(editor->edit, EL_PROMPT, current_prompt);
    el_set(editor->edit, EL_EDITOR, "emacs");
    el_set(editor->edit, EL_HIST, history, editor->history);
    el_set(editor->edit, EL_BIND, "^W", "ed-delete-prev-word", NULL);
    el_set(editor->edit, EL_BIND, "\033[3~", "ed-delete-next-char", NULL);
    el_set(editor->edit, EL_BIND, "^I", "ed-insert", NULL);
    el_source(editor->edit, NULL);
}

static void stop_editing(mr_editor *editor) {
    if (editor->edit)
        el_end(editor->edit);
    if (editor->history)
        history_end(editor->history);
}

static mr_text read_line(mr_editor *editor) {
    if (!editor->edit)
        return read_plain_line(editor);
    int length;
    el_resize(editor->edit);
    const char *line = el_gets(editor->edit, &length);
    if (line && line[0] != '\n')
        history(editor->history, &(HistEvent){0}, H_ENTER, line);
    return mr_text_of(line);
}

/* Whether more input is pending, as in a paste. A terminal reports an unfinished line only in raw mode. */
static bool has_more(mr_editor *editor) {
    if (editor->edit)
        el_set(editor->edit, EL_PREP_TERM, 1);
    const bool more = mr_stdin_has_keys();
    if (editor->edit && !more)
        el_set(editor->edit, EL_PREP_TERM, 0);
    return more;
}

#else

static void start_editing(mr_editor *editor) {
    (void)editor;
}

static void stop_editing(mr_editor *editor) {
    (void)editor;
}

static mr_text read_line(mr_editor *editor) {
    return read_plain_line(editor);
}

static bool has_more(mr_editor *editor) {
    (void)editor;
    return mr_stdin_has_keys();
}

#endif

moraine_status mr_editor_new(mr_editor **editor, moraine_error *error) {
    *editor = calloc(1, sizeof **editor);
    if (!*editor)
        return mr_fail_memory(error, "the line editor");
    (*editor)->terminal = mr_stream_is_terminal(stdin);
    start_editing(*editor);
    return MORAINE_OK;
}

void mr_editor_free(mr_editor *editor) {
    stop_editing(editor);
    mr_buffer_free(&editor->message);
    mr_buffer_free(&editor->line);
    free(editor);
}

bool mr_editor_is_terminal(const mr_editor *editor) {
    return editor->terminal;
}

static bool drop_last(mr_text *line, char byte) {
    bool present = line->length && line->data[line->length - 1] == byte;
    line->length -= present;
    return present;
}

/* False if the input ends before the message begins. */
static bool read_lines(mr_editor *editor) {
    editor->message.length = 0;
    editor->invalid_utf8 = false;
    for (editor->prompt = "> "; !mr_interrupted(); editor->prompt = ". ") {
        mr_text line = read_line(editor);
        if (!line.data)
            break;
        drop_last(&line, '\n');
        drop_last(&line, '\r');
        const bool pasted = editor->terminal && has_more(editor);
        const bool continues = pasted || drop_last(&line, '\\');
        mr_buffer_append(&editor->message, line);
        if (!continues || editor->message.length > MR_MAX_INPUT || editor->message.failed)
            return true;
        mr_buffer_add(&editor->message, "\n");
    }
    if (editor->terminal)
        fputc('\n', stderr);
    return editor->message.length > 0;
}

moraine_status mr_editor_read(mr_editor *editor, mr_text *message, moraine_error *error) {
    mr_signals_waiting(true);
    bool begun = read_lines(editor);
    int read_errno = errno;
    mr_signals_waiting(false);
    if (mr_interrupted()) {
        clearerr(stdin);
        return mr_fail(error, MORAINE_CANCELLED, "interrupted");
    }
    if (ferror(stdin))
        return mr_fail(error, MORAINE_ERROR_IO, "cannot read standard input: %s", strerror(read_errno));
    if (editor->message.failed || editor->line.failed)
        return mr_fail_memory(error, "a message");
    MR_TRY(mr_input_check_size("a message", MR_MAX(editor->message.length, editor->line.length), error));
    if (editor->invalid_utf8 && mr_text_find(mr_buffer_text(&editor->message), MR_UTF8_REPLACEMENT))
        return mr_fail(error, MORAINE_ERROR_FORMAT, "the message is not in UTF-8: set the terminal to UTF-8");
    MR_TRY(mr_input_check_text("the message", &editor->message, error));
    *message = begun ? mr_buffer_text(&editor->message) : (mr_text){0};
    return MORAINE_OK;
}
