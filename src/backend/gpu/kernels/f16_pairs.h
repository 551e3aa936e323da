// Dequantisation to f16, two values to an instruction. A pair is a word that holds two f16.
#ifndef MR_KERNELS_F16_PAIRS_H
#define MR_KERNELS_F16_PAIRS_H

#include "common.h"

MR_DEVICE uint32_t fma_pair(uint32_t x, uint32_t y, uint32_t sum) {
#if defined(__CUDA_ARCH__)
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(sum));
    return x;
#elif defined(__HIP__)
    using Pair = _Float16 __attribute__((ext_vector_type(2)));
    auto pair = [](uint32_t word) { return __builtin_bit_cast(Pair, word); };
    return __builtin_bit_cast(uint32_t, __builtin_elementwise_fma(pair(x), pair(y), pair(sum)));
#else
    auto half = [&](int shift) {
        return f16_float(x >> shift) * f16_float(y >> shift) + f16_float(sum >> shift);
    };
    return pack_f16(half(0), half(16));
#endif
}

MR_DEVICE uint32_t add_pair(uint32_t x, uint32_t y) {
#if defined(__CUDA_ARCH__)
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
    return x;
#else
    return fma_pair(x, 0x3c003c00, y);
#endif
}

// Weights are far inside f16's range, and saturating them would double the cost.
MR_DEVICE Words4 pack_octet(const float (&x)[8]) {
    return {{pack_f16(x[0], x[1]), pack_f16(x[2], x[3]), pack_f16(x[4], x[5]), pack_f16(x[6], x[7])}};
}

// scale * (code - ZERO) + addend, for eight unsigned bytes. As the low byte of the f16 16, a code adds a 64th
// of itself. The scale is 64 times larger to match, which keeps it normal from 1e-6 to 1e3.
template <uint32_t ZERO>
MR_DEVICE Words4 dequantize_bytes(Words2 codes, float scale, uint32_t addends = 0) {
    constexpr uint32_t TWICE = 0x10001, SIXTEEN = 0x4c00, SIGN = 0x8000;
    const uint32_t scales = pack_f16(64 * scale, 64 * scale);
    Words4 pairs;
    MR_UNROLL
    for (int i = 0; i < 4; i++) {
        const uint32_t raised = byte_perm(codes.v[i / 2], SIXTEEN, i % 2 ? 0x5352 : 0x5150);
        pairs.v[i] = fma_pair(add_pair(raised, (SIGN | SIXTEEN | ZERO) * TWICE), scales, addends);
    }
    return pairs;
}

// scale * code, for eight unsigned bytes, negated where the bit of `signs` is set. With no zero to subtract,
// the FMA removes the 16 exactly. The scale must be below 64.
MR_DEVICE Words4 dequantize_magnitudes(Words2 codes, uint32_t signs, float scale) {
    constexpr uint32_t SIXTEEN = 0x4c00, SIGNS = 0x80008000;
    const uint32_t scales = pack_f16(64 * scale, 64 * scale), addends = fma_pair(scales, 0xcc00cc00, 0);
    // Bit k is also at k + 15, so that one shift brings a pair's signs to their places.
    const uint32_t both = (signs & 255) * 0x8001 ^ (uint32_t)((int)float_bits(scale) >> 31);
    Words4 pairs;
    MR_UNROLL
    for (int i = 0; i < 4; i++) {
        const uint32_t raised = byte_perm(codes.v[i / 2], SIXTEEN, i % 2 ? 0x5352 : 0x5150);
        pairs.v[i] = (fma_pair(raised, scales, addends) & ~SIGNS) | (both << (15 - 2 * i) & SIGNS);
    }
    return pairs;
}

#endif
