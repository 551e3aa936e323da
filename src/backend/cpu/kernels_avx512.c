/* The kernels in simd/, compiled for AVX-512 with VNNI. */
#include "backend/cpu/kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#include "backend/cpu/simd/avx512.h"

#include "backend/cpu/simd/block_kernels.h"
#include "backend/cpu/simd/floats.h"
#include "backend/cpu/simd/kv.h"

void mr_cpu_kernels_avx512(mr_cpu_kernels *kernels) {
    install_float_kernels(kernels);
    install_block_kernels(kernels);
    install_kv_kernels(kernels);
}
#endif
