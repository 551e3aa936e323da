#include "support/testing.h"

#include <string.h>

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

void *allocate(size_t count, size_t item_bytes) {
    size_t bytes = count * item_bytes;
    void *memory = NULL;
    if (posix_memalign(&memory, 64, bytes ? bytes : 1) != 0)
        fail_with("out of memory for %zu bytes", bytes);
    return memset(memory, 0, bytes);
}
