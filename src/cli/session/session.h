/* From the settings to an open model and a loaded engine: what the commands that run a model share. */
#ifndef MR_CLI_SESSION_SESSION_H
#define MR_CLI_SESSION_SESSION_H

#include "cli/options/options.h"

/* Opens the path `settings->model` with its MTP layer and control vectors, and with its vision encoder if
 * `command` can receive an image. */
moraine_status mr_session_open_model(const mr_settings *settings, mr_command_id command,
                                     moraine_model **model, moraine_error *error);
/* The hardware options, the state folder, and callbacks that print progress and notices. */
moraine_options mr_session_options(const mr_settings *settings);

typedef struct mr_session {
    moraine_engine *engine;
    moraine_sequence *sequence; /* NULL unless the command makes one; closed with the session */
} mr_session;

/* From here on, Ctrl-C asks the work to stop: see cli/io/signals.h. */
moraine_status mr_session_open(mr_session *session, const moraine_model *model,
                               const moraine_options *options, moraine_error *error);
void mr_session_close(mr_session *session);

/* Fills an empty buffer with --prompt or --prompt-file, after whatever is piped in. Without either, the
 * prompt is standard input. */
moraine_status mr_session_read_prompt(const mr_settings *settings, mr_buffer *prompt, moraine_error *error);

/* Refuses a token count that exceeds the context of `options` or the model, so that the error comes before a
 * slow load. `what` names the tokens in the message. */
moraine_status mr_session_check_context(const moraine_model *model, const moraine_options *options,
                                        const char *what, uint64_t tokens, moraine_error *error);

/* Shows the progress of a prefill that began at `started`, unless it is quick. False if interrupted. */
bool mr_session_show_prefill(const char *stage, double started, size_t done, size_t total);

#endif
