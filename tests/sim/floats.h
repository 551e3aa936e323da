// The 16-bit formats as a GPU converts them, on any x86-64 processor.
#ifndef MR_TESTS_SIM_FLOATS_H
#define MR_TESTS_SIM_FLOATS_H

#include <stdint.h>

namespace sim {

inline uint32_t to_bits(float value) {
    return __builtin_bit_cast(uint32_t, value);
}

inline float from_bits(uint32_t bits) {
    return __builtin_bit_cast(float, bits);
}

// Has no branch, so that loops over it vectorise.
inline float from_f16(uint32_t bits) {
    uint32_t shifted = (bits & 0x7fff) << 13;
    uint32_t special = -static_cast<uint32_t>(shifted >= 0x7c00U << 13) & 0x7f800000;
    return from_bits(to_bits(from_bits(shifted) * 0x1p112f) | special | (bits & 0x8000) << 16);
}

inline uint32_t to_f16(float value) {
    uint32_t sign = to_bits(value) >> 16 & 0x8000, size = to_bits(value) & 0x7fffffff;
    if (size > 0x7f800000)
        return 0x7fff;
    if (size >= to_bits(65520.0f))
        return sign | 0x7c00;
    if (size < to_bits(0x1p-14f)) // beside 0.5, a float's last place is a subnormal f16's
        return sign | (to_bits(from_bits(size) + 0.5f) - to_bits(0.5f));
    return sign | (size - (112U << 23) + 0xfff + (size >> 13 & 1)) >> 13;
}

inline float from_bf16(uint32_t bits) {
    return from_bits(bits << 16);
}

inline uint32_t to_bf16(float value) {
    uint32_t bits = to_bits(value);
    return (bits & 0x7fffffff) > 0x7f800000 ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

} // namespace sim

#endif
