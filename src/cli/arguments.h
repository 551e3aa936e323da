/* From the command line to settings. */
#ifndef MR_CLI_ARGUMENTS_H
#define MR_CLI_ARGUMENTS_H

#include "cli/option_table.h"

/* Parses the `count` arguments that follow a command's name, and prints a notice for each flag of another
 * program that is served in another way. Every failure is wrong usage. */
moraine_status mr_arguments_parse(mr_command_id command, int count, char **arguments, mr_settings *settings,
                                  mr_given *given, moraine_error *error);

#endif
