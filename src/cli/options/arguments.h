/* Parses the command line into settings. */
#ifndef MR_CLI_OPTIONS_ARGUMENTS_H
#define MR_CLI_OPTIONS_ARGUMENTS_H

#include "cli/options/option_table.h"

/* Parses the `count` arguments after the command's name. Prints a notice for each llama.cpp or Strata flag
 * that behaves differently here. Every failure is a usage error. */
moraine_status mr_arguments_parse(mr_command_id command, int count, char **arguments, mr_settings *settings,
                                  mr_given *given, moraine_error *error);
/* Refuses mutually exclusive flags, and prints a notice for flags that have no effect. */
moraine_status mr_arguments_check(mr_command_id command, const mr_given *given, const mr_settings *settings,
                                  moraine_error *error);

/* An environment variable that stands for a flag. */
typedef struct mr_env_variable {
    const char *name, *flag;
    const char *value; /* empty if the flag takes none */
} mr_env_variable;

/* Applies the flag and prints a notice, unless its option is already `given` or belongs to another
 * command. */
moraine_status mr_arguments_take_variable(mr_command_id command, const mr_env_variable *variable,
                                          const mr_given *given, mr_settings *settings, moraine_error *error);

#endif
