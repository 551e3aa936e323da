/* --assume-vram and --assume-ram: planning for another PC. */
#ifndef MR_CLI_COMMANDS_ASSUME_H
#define MR_CLI_COMMANDS_ASSUME_H

#include "cli/options/options.h"

/* Validates both options; serves as a handler's `check`. */
moraine_status mr_assume_check(const mr_settings *settings, moraine_error *error);
/* As moraine_plan_assess, for the PC that the settings describe. */
moraine_status mr_assume_plan(const moraine_model *model, const mr_settings *settings, bool quiet,
                              moraine_plan **plan, moraine_error *error);

#endif
