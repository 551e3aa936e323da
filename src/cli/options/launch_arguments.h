/* The command line of `launch`: AGENT, then the arguments of `serve`, then -- and the agent's own. */
#ifndef MR_CLI_OPTIONS_LAUNCH_ARGUMENTS_H
#define MR_CLI_OPTIONS_LAUNCH_ARGUMENTS_H

#include "cli/options/option_table.h"

/* As mr_arguments_parse, and fills `settings->launch`. `arguments[count]` is NULL. */
moraine_status mr_launch_arguments_parse(int count, char **arguments, mr_settings *settings, mr_given *given,
                                         moraine_error *error);
/* Adds to a failure that the argument may have been meant for the agent. Returns `status`. */
moraine_status mr_launch_advise(moraine_status status, moraine_error *error);

#endif
