// The portability layer: everything that kernels may use of a GPU. CUDA, HIP and the simulator each have a
// header that defines the same names, and port_cuda.h documents them. Blocks have one dimension and whole
// warps of 32 lanes.
#ifndef MR_KERNELS_PORT_H
#define MR_KERNELS_PORT_H

#include <stddef.h>
#include <stdint.h>

constexpr int WARP = 32;

struct alignas(8) Words2 {
    uint32_t v[2];
};
struct alignas(16) Words4 {
    uint32_t v[4];
};
struct alignas(8) Floats2 {
    float v[2];
};
struct alignas(16) Floats4 {
    float v[4];
};

// A lane's share of a 16 x 16 MMA accumulator: element i is at tile_row(i), tile_col(i).
struct Tile {
    float v[8];
};

// An integer product comes back as the float INT_BIAS + product. Adding integers to that float's bits gives
// exactly this below 2^22, and saves a conversion instruction.
[[maybe_unused]] constexpr float INT_BIAS = 0x1.8p23f;
// The part of 32 int8 values that a product sums over.
enum Depth { FIRST_HALF = 1, SECOND_HALF = 2, BOTH_HALVES = 3 };

#if defined(MR_SIMULATED)
#include "port_sim.h"
#elif defined(__HIP__)
#include "port_hip.h"
#else
#include "port_cuda.h"
#endif

// Only CUDA overlaps a kernel with the one before it, and only its assembler needs in_register.
#ifndef MR_EARLY_KERNEL
#define MR_EARLY_KERNEL MR_KERNEL
MR_DEVICE void await_previous_kernel() {}
MR_DEVICE uint32_t in_register(uint32_t value) {
    return value;
}
MR_DEVICE Words4 load_early(const void *from) {
    return *static_cast<const Words4 *>(from);
}
#endif

// The bytes of `table` that the four nibbles in the low half of `nibbles` name.
MR_DEVICE uint32_t look_up_half(const Words4 &table, uint32_t nibbles) {
    const uint32_t within = nibbles & 0x7777;
    return byte_perm(byte_perm(table.v[0], table.v[1], within), byte_perm(table.v[2], table.v[3], within),
                     0x3210 | (nibbles >> 1 & 0x4444));
}
// The same for the lower or the upper nibble of each of four bytes, which suits AMD's permute instruction.
MR_DEVICE uint32_t look_up_nibbles(const Words4 &table, uint32_t bytes, bool upper) {
#if defined(__HIP__)
    const uint32_t nibbles = upper ? bytes >> 4 : bytes, within = nibbles & 0x07070707;
    return __builtin_amdgcn_perm(__builtin_amdgcn_perm(table.v[3], table.v[2], within),
                                 __builtin_amdgcn_perm(table.v[1], table.v[0], within),
                                 0x03020100 | (nibbles >> 1 & 0x04040404));
#else
    return byte_perm(look_up_half(table, bytes), look_up_half(table, bytes >> 16), upper ? 0x7531 : 0x6420);
#endif
}

MR_DEVICE Tile int_zeros() {
    return {{INT_BIAS, INT_BIAS, INT_BIAS, INT_BIAS, INT_BIAS, INT_BIAS, INT_BIAS, INT_BIAS}};
}

// "x16" is the 16-bit float of prefill: f16 that saturates. A NaN stays a NaN.
MR_DEVICE uint32_t pack_x16(float low, float high) {
    constexpr float MAX = 65504;
    auto saturate = [](float x) {
        return absolute(x) > MAX ? bits_float(float_bits(MAX) | (float_bits(x) & 0x80000000)) : x;
    };
    return pack_f16(saturate(low), saturate(high));
}
MR_DEVICE Floats2 unpack_x16(uint32_t pair) {
    return {{f16_float(pair), f16_float(pair >> 16)}};
}

// copy_async for each i below N for which locate(i, copy) calls copy(to, from). A GPU without asynchronous
// copies loads them all before it stores any.
template <int N, class Locate>
MR_DEVICE void copy_batch(Locate locate) {
    Words4 held[N] = {};
    MR_UNROLL
    for (int i = 0; i < N; i++)
        locate(i, [&](void *to, const void *from) {
            if (ASYNC_COPY)
                copy_async(to, from);
            else
                held[i] = load_global(from);
        });
    MR_UNROLL
    for (int i = 0; i < (ASYNC_COPY ? 0 : N); i++)
        locate(i, [&](void *to, const void *) { *static_cast<Words4 *>(to) = held[i]; });
}

#endif
