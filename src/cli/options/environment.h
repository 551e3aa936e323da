/* Options from environment variables: the API key, and llama.cpp's LLAMA_ARG_*. */
#ifndef MR_CLI_OPTIONS_ENVIRONMENT_H
#define MR_CLI_OPTIONS_ENVIRONMENT_H

#include "cli/options/option_table.h"

/* Sets the options that are not `given`, and prints a notice for each of llama.cpp's variables. Every failure
 * is a usage error. */
moraine_status mr_environment_apply(mr_command_id command, const mr_given *given, mr_settings *settings,
                                    moraine_error *error);

#endif
