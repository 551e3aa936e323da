/* Each fast kernel against the reference, at each level that this processor has. */
#include "support/cpu_kernels.h"

int main(void) {
    int failures = 0;
    for (mr_cpu_level level = MR_CPU_AVX2; level <= MR_CPU_AVX512; level++) {
        mr_cpu_kernels kernels;
        bool runs = mr_cpu_kernels_init(&kernels, level, NULL) == MORAINE_OK;
        failures += run_cpu_kernel_tests(mr_cpu_level_name(level), runs ? &kernels : NULL);
    }
    return failures != 0;
}
