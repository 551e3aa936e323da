/* The operating system: noticing that mapped files change while they are in use. */
#ifndef MR_BASE_OS_GUARD_H
#define MR_BASE_OS_GUARD_H

#include "base/os.h"

typedef struct mr_file_guard mr_file_guard;

/* The list and its files outlive the guard. Meanwhile, on Linux, a page of theirs that cannot be read raises
 * no SIGBUS: the file then reads as zeros, and fails the check. */
moraine_status mr_file_guard_new(const mr_file *const *files, size_t count, mr_file_guard **guard,
                                 moraine_error *error);
/* Also takes NULL. */
void mr_file_guard_free(mr_file_guard *guard);
/* The first file that may have other bytes than when it was opened, or NULL. NULL vouches for all that was
 * read from the files before the call. Renaming, linking or removing a file does not change it. It takes a
 * system call for each file, and is safe from several threads. */
const mr_file *mr_file_guard_check(mr_file_guard *guard);

#endif
