/* The kernels in simd/, compiled for AVX2 with FMA, F16C and BMI2. */
#include "backend/cpu/kernels.h"

#if defined(__x86_64__)
#include "backend/cpu/simd/avx2.h"

#include "backend/cpu/simd/block_kernels.h"
#include "backend/cpu/simd/floats.h"
#include "backend/cpu/simd/kv.h"

void mr_cpu_kernels_avx2(mr_cpu_kernels *kernels) {
    install_float_kernels(kernels);
    install_block_kernels(kernels);
    install_kv_kernels(kernels);
}
#endif
