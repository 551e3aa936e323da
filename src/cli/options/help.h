/* --help, the manual page and shell completions, all generated from the tables of commands and options. */
#ifndef MR_CLI_OPTIONS_HELP_H
#define MR_CLI_OPTIONS_HELP_H

#include "cli/options/command.h"

void mr_help_overview(FILE *stream);
/* The rest print to standard output. */
void mr_help_command(const mr_command *command);
/* In roff. */
void mr_help_manual(void);

void mr_complete_bash(void);
void mr_complete_zsh(void);
void mr_complete_fish(void);

#endif
