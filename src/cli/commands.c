/* The handler of each subcommand. A switch, so that the compiler reports a missing one. */
#include "cli/commands.h"

#include "cli/bench/bench.h"

const mr_handler *mr_command_handler(const mr_command *command) {
    switch (command->id) {
    case MR_COMMAND_RUN:
        return &mr_run_handler;
    case MR_COMMAND_SERVE:
        return &mr_serve_handler;
    case MR_COMMAND_LAUNCH:
        return &mr_launch_handler;
    case MR_COMMAND_STATUS:
        return &mr_status_handler;
    case MR_COMMAND_STOP:
        return &mr_stop_handler;
    case MR_COMMAND_LIST:
        return &mr_list_handler;
    case MR_COMMAND_PULL:
        return &mr_pull_handler;
    case MR_COMMAND_RM:
        return &mr_rm_handler;
    case MR_COMMAND_PLAN:
        return &mr_plan_handler;
    case MR_COMMAND_LOGITS:
        return &mr_logits_handler;
    case MR_COMMAND_TOKENIZE:
        return &mr_tokenize_handler;
    case MR_COMMAND_PERPLEXITY:
        return &mr_perplexity_handler;
    case MR_COMMAND_BENCH:
        return &mr_bench_handler;
    case MR_COMMAND_DOCTOR:
        return &mr_doctor_handler;
    }
    __builtin_unreachable();
}
