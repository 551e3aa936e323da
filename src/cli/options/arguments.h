/* From the command line to settings. */
#ifndef MR_CLI_OPTIONS_ARGUMENTS_H
#define MR_CLI_OPTIONS_ARGUMENTS_H

#include "cli/options/option_table.h"

/* Parses the `count` arguments that follow a command's name, and prints a notice for each flag of another
 * program that is served in another way. Every failure is wrong usage. */
moraine_status mr_arguments_parse(mr_command_id command, int count, char **arguments, mr_settings *settings,
                                  mr_given *given, moraine_error *error);
/* Refuses flags of which one would be dropped, and prints a notice for those that have no effect. */
moraine_status mr_arguments_check(mr_command_id command, const mr_given *given, const mr_settings *settings,
                                  moraine_error *error);

/* An environment variable that stands for a flag. */
typedef struct mr_env_variable {
    const char *name, *flag;
    const char *value; /* empty if the flag takes none, or has its own after = */
} mr_env_variable;

/* Does what the flag would, with a notice, unless its option is `given` or belongs to other commands. */
moraine_status mr_arguments_take_variable(mr_command_id command, const mr_env_variable *variable,
                                          const mr_given *given, mr_settings *settings, moraine_error *error);

#endif
