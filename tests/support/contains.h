/* Checks the wording of a message. */
#ifndef MR_TESTS_SUPPORT_CONTAINS_H
#define MR_TESTS_SUPPORT_CONTAINS_H

#include "support/testing.h"

#include <string.h>

static inline void assert_contains(const char *text, const char *part) {
    if (!strstr(text, part))
        fail_with("\"%s\" lacks \"%s\"", text, part);
}

#endif
