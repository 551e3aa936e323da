/* The operating system: changing files, and what it caches of them. */
#ifndef MR_BASE_OS_WRITE_H
#define MR_BASE_OS_WRITE_H

#include "base/os.h"

/* False only if there is certainly nothing at `path`. */
bool mr_path_exists(const char *path);
/* Creates the folders of `path` and writes the file. Readers find the old bytes or the new, never a mixture,
 * and a failure leaves the old. */
moraine_status mr_file_replace(const char *path, const void *bytes, size_t size, moraine_error *error);
/* Lets the system drop its cached copy of these bytes. */
void mr_file_evict(const mr_file *file, const uint8_t *source, size_t bytes);

#endif
