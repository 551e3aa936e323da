/* Reading the user's messages from standard input: a line each, or several if they end in a backslash or are
 * pasted. On a terminal, and if built with libedit, lines can be edited and recalled. */
#ifndef MR_CLI_IO_EDITOR_H
#define MR_CLI_IO_EDITOR_H

#include "base/text.h"

typedef struct mr_editor mr_editor;

moraine_status mr_editor_new(mr_editor **editor, moraine_error *error);
void mr_editor_free(mr_editor *editor);
/* Whether a person is typing, and not a pipe. */
bool mr_editor_is_terminal(const mr_editor *editor);
/* `*message` is valid until the next call, and its data is NULL at the end of the input. A signal gives
 * MORAINE_CANCELLED and drops what was typed. */
moraine_status mr_editor_read(mr_editor *editor, mr_text *message, moraine_error *error);

#endif
