/* The subcommands, as the parser, the config file and --help know them. */
#ifndef MR_CLI_OPTIONS_COMMAND_H
#define MR_CLI_OPTIONS_COMMAND_H

#include "cli/options/options.h"

typedef struct mr_command {
    const char *name;
    mr_command_id id;
    const char *synopsis, *summary, *details;
} mr_command;

/* Ends with a row whose name is NULL. */
extern const mr_command mr_commands[];

/* NULL if there is none. */
const mr_command *mr_command_find(const char *name);
/* Whether MODEL comes before the command's synopsis. */
bool mr_command_takes_model(const mr_command *command);

#endif
