/* Dispatch from a subcommand to its code. */
#ifndef MR_CLI_COMMANDS_H
#define MR_CLI_COMMANDS_H

#include "cli/commands/handler.h"
#include "cli/options/command.h"

const mr_handler *mr_command_handler(const mr_command *command);

#endif
