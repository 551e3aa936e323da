/* Gives the program a simulated GPU, whose driver's calls the injector can fail. */
#include "device/driver.h"
#include "failures/injector.h"
#include "sim/sim.h"

#include <stdlib.h>

enum { UNKNOWN_ERROR = 999 };

static mr_driver real, failing;

/* clang-format off */
#define CALLS(X)                                                                                             \
    X(MR_RESULT_OUT_OF_MEMORY, false, alloc, (mr_address *a, size_t b), (a, b))                              \
    X(MR_RESULT_OUT_OF_MEMORY, false, host_alloc, (void **a, size_t b, unsigned c), (a, b, c))               \
    X(MR_RESULT_OUT_OF_MEMORY, false, host_register, (void *a, size_t b, unsigned c), (a, b, c))             \
    X(MR_RESULT_OUT_OF_MEMORY, false, stream_create, (void **a, unsigned b), (a, b))                         \
    X(MR_RESULT_OUT_OF_MEMORY, false, event_create, (void **a, unsigned b), (a, b))                          \
    X(MR_RESULT_OUT_OF_MEMORY, false, graph_create, (void **a, void *b, unsigned long long c), (a, b, c))    \
    X(UNKNOWN_ERROR, false, host_address, (mr_address *a, void *b, unsigned c), (a, b, c))                   \
    X(UNKNOWN_ERROR, false, launch, (void *a, void *b, mr_grid c, uint32_t d, uint32_t e, const void *f,     \
                                     size_t g), (a, b, c, d, e, f, g))                                       \
    X(UNKNOWN_ERROR, false, upload, (mr_address a, const void *b, size_t c, void *d), (a, b, c, d))          \
    X(UNKNOWN_ERROR, false, download, (void *a, mr_address b, size_t c, void *d), (a, b, c, d))              \
    X(UNKNOWN_ERROR, false, copy, (mr_address a, mr_address b, size_t c, void *d), (a, b, c, d))             \
    X(UNKNOWN_ERROR, false, fill, (mr_address a, unsigned char b, size_t c, void *d), (a, b, c, d))          \
    X(UNKNOWN_ERROR, false, stream_wait, (void *a, void *b, unsigned c), (a, b, c))                          \
    X(UNKNOWN_ERROR, false, event_record, (void *a, void *b), (a, b))                                        \
    X(UNKNOWN_ERROR, false, capture_begin, (void *a, int b), (a, b))                                         \
    X(UNKNOWN_ERROR, false, graph_launch, (void *a, void *b), (a, b))                                        \
    X(UNKNOWN_ERROR, true, synchronize, (void), ())                                                          \
    X(UNKNOWN_ERROR, true, stream_synchronize, (void *a), (a))                                               \
    X(UNKNOWN_ERROR, true, event_synchronize, (void *a), (a))                                                \
    X(UNKNOWN_ERROR, true, stream_query, (void *a), (a))                                                     \
    X(UNKNOWN_ERROR, true, event_query, (void *a), (a))
/* clang-format on */

/* A wait that fails has still `waited`, since a GPU that has failed touches no more memory. */
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define DEFINE(failure, waited, name, parameters, arguments)                                                 \
    static mr_result failing_##name parameters {                                                             \
        const bool fails = decide("gpu", #name) == FAILS;                                                    \
        const mr_result result = fails && !(waited) ? (failure) : real.name arguments;                       \
        return fails ? (failure) : result;                                                                   \
    }
#define INSTALL(failure, waited, name, parameters, arguments) failing.name = failing_##name;
/* NOLINTEND(bugprone-macro-parentheses) */

CALLS(DEFINE)

/* Only a GPU with a digest of its kernels gets the self-test. */
static moraine_status probe_for_testing(uint32_t index, mr_device_info *info, moraine_error *error) {
    MR_TRY(real.probe(index, info, error));
    info->kernels_digest = 1;
    return MORAINE_OK;
}

static mr_result refuse_stream(void **stream, unsigned flags) {
    (void)stream, (void)flags;
    return UNKNOWN_ERROR;
}

__attribute__((constructor)) static void install(void) {
    mr_sim_install(&(mr_sim_config){0});
    const mr_driver *driver = NULL;
    mr_driver_find(0, &driver, &(uint32_t){0}, NULL);
    failing = real = *driver;
    CALLS(INSTALL)
    if (getenv("BROKEN_GPU")) { /* which the self-test finds at once */
        failing.probe = probe_for_testing;
        failing.stream_create = refuse_stream;
    }
    mr_driver_select(&failing);
}
