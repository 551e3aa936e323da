/* The matmul of each block format, and the packing of their inputs. */
#ifndef MR_BACKEND_CPU_SIMD_BLOCK_KERNELS_H
#define MR_BACKEND_CPU_SIMD_BLOCK_KERNELS_H

#include "backend/cpu/simd/blocks.h"

static void pack_quads(const float *x, uint32_t cols, void *packed) {
    pack(MR_INPUT_Q8_QUADS, x, cols, packed);
}

static void pack_planes(const float *x, uint32_t cols, void *packed) {
    pack(MR_INPUT_Q8_PLANES, x, cols, packed);
}

#define DEFINE_KERNEL(name, id, values, bytes) DEFINE_MATMUL(name, format_of(MR_##name, values, bytes))
MR_BLOCK_TYPES(DEFINE_KERNEL)
#undef DEFINE_KERNEL

static void install_block_kernels(mr_cpu_kernels *kernels) {
    kernels->pack[MR_INPUT_Q8_QUADS] = pack_quads;
    kernels->pack[MR_INPUT_Q8_PLANES] = pack_planes;
#define INSTALL_KERNEL(name, id, values, bytes)                                                              \
    kernels->input_format[MR_##name] = input_format_of(MR_##name);                                           \
    kernels->matmul[MR_##name] = matmul_##name;
    MR_BLOCK_TYPES(INSTALL_KERNEL)
#undef INSTALL_KERNEL
}

#endif
