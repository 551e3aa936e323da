/* Reads a mapping's flags from /proc/self/smaps. */
#include "support/pages.h"

#include "support/testing.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool pages_have(const void *address, const char *flag) {
    FILE *file = fopen("/proc/self/smaps", "re");
    assert_non_null(file);
    char line[4096];
    bool inside = false, found = false;
    while (fgets(line, sizeof line, file)) {
        char *after;
        const uintptr_t start = strtoull(line, &after, 16);
        if (*after == '-')
            inside = start <= (uintptr_t)address && (uintptr_t)address < strtoull(after + 1, NULL, 16);
        else if (inside && strncmp(line, "VmFlags:", 8) == 0)
            found = strstr(line + 8, flag) != NULL;
    }
    fclose(file);
    return found;
}
