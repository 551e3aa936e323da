/* The GPU self-test, which runs before a GPU is trusted with a model: every kernel against the CPU's
 * reference, then the clock, graphs and the GPU-CPU handshake. What fails is replaced by a fallback:
 * portable kernels, or eager mode. */
#ifndef MR_SELFTEST_SELFTEST_H
#define MR_SELFTEST_SELFTEST_H

#include "selftest/checks.h"
#include "selftest/result_file.h"

typedef struct mr_selftest {
    mr_verdict verdict;
    mr_checks fast;     /* of the usual kernels, unless they were left out */
    mr_checks portable; /* of those that were tried last, if any failed */
    mr_checks launches;
    double seconds;
} mr_selftest;

/* Tests GPU `index`, which must not be open, in a context of its own. If the test that left
 * `before` did not finish, this one leaves out what stopped it. The call fails only if the test cannot be
 * made, as when VRAM is full. With a `state_directory`, it keeps there the verdict that applies if the
 * process ends meanwhile, which the caller must then replace. */
moraine_status mr_selftest_run(uint32_t index, const mr_verdict *before, const char *state_directory,
                               mr_selftest *test, moraine_error *error);
/* Runs the test, from the start unless the last one did not finish, and keeps the verdict in the options'
 * `state_directory`, or gives a notice. If the test cannot be made, the old verdict is kept. */
moraine_status mr_selftest_renew(uint32_t index, const mr_device_info *gpu, const moraine_options *options,
                                 mr_selftest *test, moraine_error *error);

/* Fails, with the remedy, unless the verdict lets the GPU be used. */
moraine_status mr_selftest_admit(const mr_device_info *gpu, const mr_verdict *verdict, moraine_error *error);

enum { MR_FALLBACKS_TEXT = 160 }; /* is room for all */
/* A sum of mr_fallback, in words. */
void mr_fallbacks_name(unsigned fallbacks, char *text, size_t bytes);

/* As mr_device_open, with the fallbacks that the self-test finds, and a notice of them; or an error, if the
 * GPU fails it. The test is run only if no verdict is remembered. */
moraine_status mr_selftest_open(uint32_t index, const moraine_options *options, mr_device **device,
                                moraine_error *error);

#endif
