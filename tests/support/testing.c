/* The checks and helpers that all C tests use. */
#include "support/testing.h"

#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

void check_at_most(double value, double limit, const char *file, int line, const char *what, ...) {
    if (value <= limit)
        return;
    va_list arguments;
    va_start(arguments, what);
    vprint_error(what, arguments);
    va_end(arguments);
    print_error(": %g exceeds %g\n", value, limit);
    _fail(file, line);
}

void skip_because(const char *reason) {
    print_message("skipped: %s\n", reason);
    skip();
}

bool run_tool(const char *script, const char *first, const char *second) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/tests/tools/%s", MR_SOURCE_DIR, script);
    char *arguments[] = {"python3", "-B", path, (char *)first, (char *)second, NULL};
    pid_t child = 0;
    int status = -1;
    if (posix_spawnp(&child, arguments[0], NULL, NULL, arguments, environ) == 0)
        waitpid(child, &status, 0);
    return status == 0;
}

void *allocate(size_t count, size_t item_bytes) {
    size_t bytes = count * item_bytes;
    void *memory = NULL;
    if (posix_memalign(&memory, 64, bytes ? bytes : 1) != 0)
        fail_with("out of memory for %zu bytes", bytes);
    return memset(memory, 0, bytes);
}
