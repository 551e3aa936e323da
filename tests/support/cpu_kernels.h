/* Checks of a table of fast CPU kernels against the reference's, for real and for emulated instructions. */
#ifndef MR_TESTS_SUPPORT_CPU_KERNELS_H
#define MR_TESTS_SUPPORT_CPU_KERNELS_H

#include "backend/cpu/kernels.h"

/* Runs them as a cmocka group and returns the failures. If `kernels` is NULL, each is skipped. */
int run_cpu_kernel_tests(const char *name, const mr_cpu_kernels *kernels);
/* Likewise for a table that overrides some matmuls of `kernels`, and must give the same bits. */
int run_cpu_override_tests(const char *name, const mr_cpu_kernels *kernels, const mr_cpu_kernels *overrides);

#endif
