// The types in which instructions' meanings are written, and the operations that both ALUs have.
#ifndef MR_TESTS_RDNA_VALUES_H
#define MR_TESTS_RDNA_VALUES_H

#include "rdna/syntax.h"
#include "sim/floats.h"

#include <type_traits>

namespace rdna {

using u16 = uint16_t;
using i16 = int16_t;
using u32 = uint32_t;
using i32 = int32_t;
using u64 = uint64_t;
using i64 = int64_t;

// An f16, widened. As a result it is rounded to nearest even.
struct Half {
    float value;
};
// A lane's bit of a scalar mask.
struct Bit {
    u32 value;
};
// The lane's own number, for which no operand stands.
struct LaneNumber {
    u32 value;
};

template <class T>
constexpr Type type_of() {
    if (std::is_same_v<T, Half>)
        return Type::F16;
    if (std::is_same_v<T, Bit> || std::is_same_v<T, bool>)
        return Type::LANE_MASK;
    if (std::is_same_v<T, LaneNumber>)
        return Type::LANE_NUMBER;
    if (std::is_same_v<T, float>)
        return Type::F32;
    if (sizeof(T) == 8)
        return std::is_signed_v<T> ? Type::I64 : Type::B64;
    return sizeof(T) == 2 ? Type::B16 : Type::B32;
}

template <class T, class Bits>
T from_register(Bits bits) {
    if constexpr (std::is_same_v<T, Half>)
        return {sim::from_f16(bits)};
    else if constexpr (std::is_same_v<T, float>)
        return sim::from_bits(bits);
    else
        return T{static_cast<std::conditional_t<std::is_integral_v<T>, T, u32>>(bits)};
}

template <class T>
auto to_register(T value) {
    if constexpr (std::is_same_v<T, Half>)
        return sim::to_f16(value.value);
    else if constexpr (std::is_same_v<T, float>)
        return sim::to_bits(value);
    else if constexpr (std::is_same_v<T, bool>)
        return u32{value};
    else
        return static_cast<std::make_unsigned_t<T>>(value);
}

// IEEE's maxNum and minNum, with -0 below +0.
inline float max_number(float a, float b) {
    const float equal = sim::from_bits(sim::to_bits(a) & sim::to_bits(b));
    return a == b ? equal : a > b || __builtin_isnan(b) ? a : b;
}
inline float min_number(float a, float b) {
    return -max_number(-a, -b);
}

// Conversions saturate, and give 0 for a NaN.
inline i32 to_i32(float x) {
    const i32 inside = static_cast<i32>(__builtin_fabsf(x) < 0x1p31f ? x : 0);
    return x >= 0x1p31f ? INT32_MAX : x <= -0x1p31f ? INT32_MIN : inside;
}
inline u32 to_u32(float x) {
    return x >= 0x1p32f ? UINT32_MAX : static_cast<u32>(x > 0 ? x : 0);
}

inline u32 low_bits(u32 count) {
    return (1U << (count & 31)) - 1;
}

// The `count` low bits, with the highest of them as the sign.
inline i32 sign_extend(u32 bits, u32 count) {
    return count ? static_cast<i32>(bits << (32 - count)) >> (32 - count) : 0;
}

inline u32 reverse_bits(u32 bits) {
    u32 reversed = 0;
    for (int i = 0; i < 32; i++)
        reversed |= (bits >> i & 1) << (31 - i);
    return reversed;
}

// These two give -1 for 0.
inline i32 leading_zeros(u32 bits) {
    return bits ? __builtin_clz(bits) : -1;
}
inline i32 trailing_zeros(u32 bits) {
    return bits ? __builtin_ctz(bits) : -1;
}

// A comparison is the set of outcomes for which it holds.
enum : i32 { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

template <class T>
i32 compare(T a, T b) {
    return a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED;
}
inline i32 compare(Half a, Half b) {
    return compare(a.value, b.value);
}

// The outcomes of a comparison that a mnemonic calls `name`, such as "ngt".
inline i32 outcomes_of(std::string_view name) {
    static constexpr std::string_view NAMES[] = {"f", "lt",  "eq",  "le",  "gt",  "lg",  "ge",  "o",
                                                 "u", "nge", "nlg", "ngt", "nle", "neq", "nlt", "t"};
    for (i32 outcomes = 0; outcomes < 16; outcomes++)
        if (NAMES[outcomes] == (name == "ne" ? "lg" : name))
            return outcomes;
    throw Unknown("the comparison " + std::string(name));
}

} // namespace rdna

#endif
