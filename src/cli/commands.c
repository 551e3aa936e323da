#include "cli/options/command.h"

const mr_command *const mr_commands[] = {&mr_run_command,
                                         &mr_serve_command,
                                         &mr_list_command,
                                         &mr_pull_command,
                                         &mr_plan_command,
                                         &mr_logits_command,
                                         &mr_tokenize_command,
                                         &mr_perplexity_command,
                                         &mr_bench_command,
                                         &mr_doctor_command,
                                         NULL};

const mr_command *mr_command_find(const char *name) {
    const mr_command *const *command = mr_commands;
    while (*command && strcmp((*command)->name, name) != 0)
        command++;
    return *command;
}

bool mr_command_takes_model(const mr_command *command) {
    return command->id != MR_COMMAND_PULL && command->id != MR_COMMAND_LIST;
}
