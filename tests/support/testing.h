/* cmocka, with the headers that it wants first, and the checks that all tests use. */
#ifndef MR_TESTS_SUPPORT_TESTING_H
#define MR_TESTS_SUPPORT_TESTING_H

#include "moraine.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#ifdef __cplusplus
extern "C" {
#endif

#include <cmocka.h>

/* Fails the test with a message. Unlike fail_msg, analysers know that it does not return. */
#define fail_with(...)                                                                                       \
    do {                                                                                                     \
        fail_msg(__VA_ARGS__);                                                                               \
        abort();                                                                                             \
    } while (0)

/* `call` may use a moraine_error named `error`, whose message is shown if it fails. */
#define assert_ok(call)                                                                                      \
    do {                                                                                                     \
        moraine_error error = {MORAINE_OK, ""};                                                              \
        if ((call) != MORAINE_OK)                                                                            \
            fail_with("%s: %s", #call, error.message);                                                       \
    } while (0)

/* Fails on NaN too. `what` is a format and its arguments. */
#define assert_at_most(value, limit, ...) check_at_most(value, limit, __FILE__, __LINE__, __VA_ARGS__)
void check_at_most(double value, double limit, const char *file, int line, const char *what, ...)
    __attribute__((format(printf, 5, 6)));

/* Skips the test, and says why. */
void skip_because(const char *reason);

/* Runs a Python script of tests/tools/ with two arguments, and returns whether it succeeded. */
bool run_tool(const char *script, const char *first, const char *second);

/* Zeroed, exactly this large and aligned to 64 bytes, or the test fails. Release it with free. */
void *allocate(size_t count, size_t item_bytes);

#ifdef __cplusplus
}
#endif

#endif
