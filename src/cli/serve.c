#include "cli/commands.h"

static moraine_status run(const moraine_model *model, const mr_settings *settings, moraine_error *error) {
    (void)model, (void)settings;
    return mr_fail(error, MORAINE_ERROR_UNSUPPORTED, "this build has no server");
}

const mr_command mr_serve_command = {.name = "serve",
                                     .id = MR_COMMAND_SERVE,
                                     .synopsis = "[OPTIONS]",
                                     .summary = "serve",
                                     .details = "",
                                     .run = run};
