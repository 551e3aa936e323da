/* The kernels of simd/vbmi.h, for AVX-512 with VBMI and GFNI besides VNNI. */
#include "backend/cpu/kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#include "backend/cpu/simd/avx512.h"

#include "backend/cpu/simd/vbmi.h"

void mr_cpu_kernels_vbmi(mr_cpu_kernels *kernels) {
    install_vbmi_kernels(kernels);
}
#endif
