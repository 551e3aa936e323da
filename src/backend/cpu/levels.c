/* Which instruction sets may run here, and the kernels for each. */
#include "backend/cpu/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <stdlib.h>

static bool has_all(unsigned bits, unsigned wanted) {
    return (bits & wanted) == wanted;
}

mr_cpu_level mr_cpu_detect(void) {
    enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6 };
    unsigned a = 0, b = 0, c = 0, d = 0;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C))
        return MR_CPU_REFERENCE;

    unsigned saved = 0; /* XCR0: the registers that the operating system preserves */
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!has_all(saved, SAVES_YMM) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) ||
        !has_all(b, bit_AVX2 | bit_BMI2))
        return MR_CPU_REFERENCE;

    bool wide = has_all(saved, SAVES_ZMM) && has_all(c, bit_AVX512VNNI) &&
                has_all(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
    const char *veto = getenv("MORAINE_NO_AVX512");
    return wide && !(veto && *veto) ? MR_CPU_AVX512 : MR_CPU_AVX2;
}

/* Of the processors with AVX-512 VNNI, only Cascade Lake and Cooper Lake have not. The kernels' results are
 * the same, so this is no level of its own. */
static bool has_vbmi(void) {
    unsigned a = 0, b = 0, c = 0, d = 0;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && has_all(c, bit_AVX512VBMI | bit_GFNI);
}
#else
mr_cpu_level mr_cpu_detect(void) {
    return MR_CPU_REFERENCE;
}
#endif

const char *mr_cpu_level_name(mr_cpu_level level) {
    switch (level) {
    case MR_CPU_AVX2:
        return "AVX2";
    case MR_CPU_AVX512:
        return "AVX-512 VNNI";
    default:
        return "reference";
    }
}

moraine_status mr_cpu_kernels_init(mr_cpu_kernels *kernels, mr_cpu_level level, moraine_error *error) {
    mr_cpu_level best = mr_cpu_detect();
    if (level > best)
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "this processor cannot run the %s kernels: use the %s kernels",
                       mr_cpu_level_name(level), mr_cpu_level_name(best));
    mr_cpu_kernels_reference(kernels);
#if defined(__x86_64__)
    if (level >= MR_CPU_AVX2)
        mr_cpu_kernels_avx2(kernels);
    if (level >= MR_CPU_AVX512)
        mr_cpu_kernels_avx512(kernels);
    if (level >= MR_CPU_AVX512 && has_vbmi())
        mr_cpu_kernels_vbmi(kernels);
#endif
    return MORAINE_OK;
}
