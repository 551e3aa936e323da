// The dot product of dot.h for packed weights, with fewer instructions for each row of activations.
#ifndef MR_KERNELS_DOT_PACKED_H
#define MR_KERNELS_DOT_PACKED_H

#include "dot.h"
#include "packed.h"

// A lane's group of one row: 2^UP value = scale * code - offset, with a scale for each half.
template <int T>
struct SignedGroup {
    using C = Chunk<T>;
    static constexpr bool OFFSET = Format<T>::OFFSET || T == MR_Q2_0;
    // Codes with a bias move up to the top of their bytes, where flipping a bit centres them.
    static constexpr int UP = Format<T>::BIAS && !OFFSET ? 8 - C::BITS : 0;
    uint32_t codes[8];
    float scales[2], offset;

    MR_MEMBER SignedGroup(const Fetched<T> &from, int r) {
        auto plane = [&](int first, int bits, int quad, int to) {
            const uint32_t word = from.words[r * C::BITS + first + quad * bits / 8];
            const int at = quad * bits % 8;
            return (at > to ? word >> (at - to) : word << (to - at)) & ONES * ((1 << bits) - 1) << to;
        };
        MR_UNROLL
        for (int quad = 0; quad < 8; quad++) {
            const Octet eight = from.unpack_octet(r, quad / 2);
            codes[quad] = quad % 2 ? eight.high : eight.low;
            if constexpr (UP > 0)
                codes[quad] = plane(0, C::LOW, quad, UP) ^ ONES * 128;
            if constexpr (UP > 0 && C::HIGH > 0)
                codes[quad] ^= plane(C::LOW, C::HIGH, quad, UP + C::LOW);
            scales[quad / 4] = eight.scale;
            offset = T == MR_Q2_0 ? eight.scale : eight.offset;
        }
    }

    // Returns sum + 2^UP w . x. The integer sums start from INT_BIAS, whose product with a scale is exact, as
    // a scale has at most 19 significant bits.
    MR_MEMBER float add(const InputGroup &x, float sum) const {
        int dots[2] = {(int)float_bits(INT_BIAS), (int)float_bits(INT_BIAS)};
        MR_UNROLL
        for (int i = 0; i < 8; i++) {
            int &dot = dots[Format<T>::HALVES ? i / 4 : 0];
            dot = dp4a(codes[i], x.codes[i / 4].v[i % 4], dot);
        }
        float value = fma_f32(scales[0], bits_float(dots[0]), -INT_BIAS * scales[0]);
        if (Format<T>::HALVES)
            value = fma_f32(scales[1], bits_float(dots[1]) - INT_BIAS, value);
        if (OFFSET)
            value = fma_f32(-offset, (float)((int16_t)x.header.v[1] + ((int)x.header.v[1] >> 16)), value);
        return fma_f32(value, bits_float(x.header.v[0]), sum);
    }
};

#endif
