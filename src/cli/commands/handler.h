/* The code behind a subcommand. Each command's file defines one handler. */
#ifndef MR_CLI_COMMANDS_HANDLER_H
#define MR_CLI_COMMANDS_HANDLER_H

#include "cli/options/options.h"

typedef struct mr_handler {
    /* Finds usage errors that involve more than one option. May be NULL. */
    moraine_status (*check)(const mr_settings *settings, moraine_error *error);
    /* If this is set and returns false, no model is opened and `run` gets NULL. */
    bool (*needs_model)(const mr_settings *settings);
    moraine_status (*run)(const moraine_model *model, const mr_settings *settings, moraine_error *error);
} mr_handler;

static inline bool mr_needs_no_model(const mr_settings *settings) {
    (void)settings;
    return false;
}

extern const mr_handler mr_run_handler, mr_serve_handler, mr_list_handler, mr_pull_handler, mr_rm_handler,
    mr_plan_handler, mr_logits_handler, mr_tokenize_handler, mr_perplexity_handler, mr_doctor_handler,
    mr_status_handler, mr_stop_handler, mr_launch_handler;

#endif
