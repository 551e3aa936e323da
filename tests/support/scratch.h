/* A folder for a test's files. */
#ifndef MR_TESTS_SUPPORT_SCRATCH_H
#define MR_TESTS_SUPPORT_SCRATCH_H

#include <stddef.h>

/* A set-up and a tear-down for cmocka: the folder is empty at first, and removed with all that it holds. */
int scratch_create(void **state);
int scratch_remove(void **state);
/* The path of `name` in the folder, valid until the next call. */
const char *scratch_path(const char *name);
/* Writes a file there, and returns its path. */
const char *scratch_write(const char *name, const void *bytes, size_t size);

#endif
