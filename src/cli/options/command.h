/* The subcommands, one to a file. */
#ifndef MR_CLI_OPTIONS_COMMAND_H
#define MR_CLI_OPTIONS_COMMAND_H

#include "cli/options/options.h"

typedef struct mr_command {
    const char *name;
    mr_command_id id;
    const char *synopsis, *summary, *details;
    /* Finds the wrong usage that no single option shows. May be NULL. */
    moraine_status (*check)(const mr_settings *settings, moraine_error *error);
    /* If this is set and false, `run` gets no model. */
    bool (*needs_model)(const mr_settings *settings);
    moraine_status (*run)(const moraine_model *model, const mr_settings *settings, moraine_error *error);
} mr_command;

extern const mr_command mr_run_command, mr_plan_command, mr_logits_command, mr_tokenize_command,
    mr_perplexity_command, mr_bench_command, mr_serve_command, mr_pull_command, mr_list_command,
    mr_doctor_command;

/* All of them, and then NULL. */
extern const mr_command *const mr_commands[];

/* NULL if there is none. */
const mr_command *mr_command_find(const char *name);
/* Whether MODEL comes before the command's synopsis. */
bool mr_command_takes_model(const mr_command *command);

#endif
