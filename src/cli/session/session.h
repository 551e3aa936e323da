/* From the settings to a loaded engine. */
#ifndef MR_CLI_SESSION_SESSION_H
#define MR_CLI_SESSION_SESSION_H

#include "cli/options/options.h"

/* Opens `settings->model`, which is a path, with its draft layer, and with its vision encoder if `command`
 * can meet a picture. */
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

/* Refuses `tokens` that `options` or the model rule out already, so that nobody waits for a load to hear it.
 * `what` names them. */
moraine_status mr_session_check_context(const moraine_model *model, const moraine_options *options,
                                        const char *what, uint64_t tokens, moraine_error *error);

/* Shows the progress of reading tokens, once that has taken a while since `started`. False if interrupted. */
bool mr_session_show_prefill(const char *stage, double started, size_t done, size_t total);

#endif
