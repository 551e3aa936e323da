/* Each fast kernel against the reference, at each level that this processor has. */
#include "support/cpu_kernels.h"

int main(void) {
    int failures = 0;
    for (mr_cpu_level level = MR_CPU_AVX2; level <= MR_CPU_AVX512; level++) {
        mr_cpu_kernels kernels;
        bool runs = mr_cpu_kernels_init(&kernels, level, NULL) == MORAINE_OK;
        failures += run_cpu_kernel_tests(mr_cpu_level_name(level), runs ? &kernels : NULL);
    }

    /* The last level has taken the VBMI kernels, if the processor has them. */
    mr_cpu_kernels plain, best;
    bool differ = false;
#if defined(__x86_64__)
    if (mr_cpu_kernels_init(&best, MR_CPU_AVX512, NULL) == MORAINE_OK) {
        plain = best;
        mr_cpu_kernels_avx512(&plain);
        differ = plain.matmul[MR_IQ3_S] != best.matmul[MR_IQ3_S];
    }
#endif
    failures += run_cpu_override_tests("VBMI", differ ? &plain : NULL, &best);
    return failures != 0;
}
