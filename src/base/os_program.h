/* The operating system: finding and running other programs. Only a program may call these, not the library.
 * A list of arguments starts with the program's path, and ends with NULL. */
#ifndef MR_BASE_OS_PROGRAM_H
#define MR_BASE_OS_PROGRAM_H

#include "base/error.h"
#include "base/path.h"

/* Searches the absolute folders of PATH. Empty if there is no such program. */
mr_path mr_program_find(const char *name);
/* Sets a variable for the programs that are run from now on. An empty value removes it. */
moraine_status mr_program_set_variable(const char *name, const char *value, moraine_error *error);

/* Runs a program in this one's place, on its terminal. Where the system cannot replace a process, it returns
 * once that program has ended, with the status to exit with. */
moraine_status mr_program_exec(const char *const *arguments, int *exit_status, moraine_error *error);

/* This program's own file. Empty on failure. */
mr_path mr_program_self(void);
/* Starts a program that outlives this one and its terminal, with its output appended to the file `log`.
 * `*watch` is for mr_program_has_ended; close it with mr_descriptor_close. */
moraine_status mr_program_detach(const char *const *arguments, const char *log, int *watch,
                                 moraine_error *error);
bool mr_program_has_ended(int watch);

#endif
