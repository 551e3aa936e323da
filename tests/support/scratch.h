/* Files in a temporary folder that goes when the test program ends. Any failure fails the test. */
#ifndef MR_TESTS_SUPPORT_SCRATCH_H
#define MR_TESTS_SUPPORT_SCRATCH_H

#include <stddef.h>

typedef struct scratch_name {
    char text[1024];
} scratch_name;

scratch_name scratch_path(const char *name);
/* Returns the file's path. */
scratch_name scratch_write(const char *name, const void *bytes, size_t size);

#endif
