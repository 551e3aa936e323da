/* The operating system: a private folder whose files several processes add and remove. */
#ifndef MR_BASE_OS_SHARED_H
#define MR_BASE_OS_SHARED_H

#include "base/error.h"

/* Creates the folder, and those above it that are missing, for this user alone. Fails if it is there and
 * another user's. */
moraine_status mr_folder_create_private(const char *path, moraine_error *error);

/* Waits up to `seconds` for the lock in the file `path`. The system releases it if the process dies. */
moraine_status mr_lock_take(const char *path, double seconds, int *lock, moraine_error *error);
void mr_lock_release(int lock);

/* Another process may have removed the file, so these four do not fail. */
void mr_file_discard(const char *path);
/* Only an empty one. */
void mr_folder_discard(const char *path);
/* Makes now the time of its last change. */
void mr_file_touch(const char *path);
/* The time of its last change, in seconds since some moment; 0 if it is gone. */
double mr_file_changed(const char *path);

#endif
