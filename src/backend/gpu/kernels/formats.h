// Dequantisation of GGUF's block formats on the GPU. Every kernel reads quantised weights through
// `unpack_octet`, eight values at a time. A "group" is 32 consecutive values of a row, whatever the block
// size.
// The layouts and codebooks are those of ggml (MIT); see LICENSE.
#ifndef MR_KERNELS_FORMATS_H
#define MR_KERNELS_FORMATS_H

#include "common.h"
#include "format/types.h"

MR_TABLE uint64_t IQ2_XXS_GRID[] = {
#include "format/codebooks/iq2_xxs.inc"
};
MR_TABLE uint64_t IQ2_XS_GRID[] = {
#include "format/codebooks/iq2_xs.inc"
};
MR_TABLE uint64_t IQ2_S_GRID[] = {
#include "format/codebooks/iq2_s.inc"
};
MR_TABLE uint64_t IQ1_GRID[] = {
#include "format/codebooks/iq1.inc"
};
MR_TABLE uint32_t IQ3_XXS_GRID[] = {
#include "format/codebooks/iq3_xxs.inc"
};
MR_TABLE uint32_t IQ3_S_GRID[] = {
#include "format/codebooks/iq3_s.inc"
};

template <int T>
struct Block;
#define MR_BLOCK(name, id, values, bytes)                                                                    \
    template <>                                                                                              \
    struct Block<id> {                                                                                       \
        static constexpr int VALUES = (values), BYTES = (bytes);                                             \
    };
MR_TYPES(MR_BLOCK)
#undef MR_BLOCK

template <int T>
struct Format : Block<T> {
    static constexpr int TYPE = T;
    static constexpr int BIAS = T == MR_Q2_0   ? 1
                                : T == MR_Q3_K ? 4
                                : T == MR_Q4_0 ? 8
                                : T == MR_Q5_0 ? 16
                                : T == MR_Q6_K ? 32
                                               : 0;
    static constexpr bool OFFSET =
        T == MR_Q4_1 || T == MR_Q5_1 || T == MR_Q2_K || T == MR_Q4_K || T == MR_Q5_K;
    // A scale for each half of a group, not one for the whole.
    static constexpr bool HALVES = T == MR_Q2_K || T == MR_Q3_K || T == MR_Q6_K || T == MR_IQ2_XS ||
                                   T == MR_IQ2_S || T == MR_IQ1_M || T == MR_NVFP4;
    // Magnitudes from a codebook, and a bit for each sign.
    static constexpr bool SIGN_BITS =
        T == MR_IQ2_XXS || T == MR_IQ2_XS || T == MR_IQ2_S || T == MR_IQ3_XXS || T == MR_IQ3_S;
};

MR_DEVICE bool is_float(uint32_t type) {
    return type == MR_F32 || type == MR_F16 || type == MR_BF16;
}

// Each calls `body` with the Format of `type`.
#define MR_CASE(name, id, values, bytes)                                                                     \
    case id:                                                                                                 \
        body(Format<id>());                                                                                  \
        break;
template <class Body>
MR_DEVICE void with_block_type(uint32_t type, Body body) {
    switch (type) { MR_BLOCK_TYPES(MR_CASE) }
}
template <class Body>
MR_DEVICE void with_float_type(uint32_t type, Body body) {
    switch (type) { MR_FLOAT_TYPES(MR_CASE) }
}
#undef MR_CASE

// For a kernel that is made for type T, or for ANY_TYPE.
constexpr int ANY_TYPE = -1;
template <int T, class Body>
MR_DEVICE void with_block_type_of(uint32_t type, Body body) {
    if constexpr (T == ANY_TYPE)
        with_block_type(type, body);
    else
        body(Format<T>());
}

// Whether the experts' kernels for T apply per-expert scales. Of published files only NVFP4 ones have any.
template <int T>
constexpr bool TAKES_SCALES = T == ANY_TYPE || T == MR_NVFP4;

// Eight values: scale * (code - BIAS) - offset, with a signed byte for each code.
struct Octet {
    uint32_t low, high;
    float scale, offset;
};

// Reads words from an address that has a smaller alignment. Aligned loads, which neighbours share, are faster
// than narrow ones.
struct Unaligned {
    const uint32_t *words;
    uint32_t selector;

    MR_MEMBER explicit Unaligned(const uint8_t *bytes, int alignment = 2) {
        int skew = (int)(reinterpret_cast<uintptr_t>(bytes) & (4 - alignment));
        words = reinterpret_cast<const uint32_t *>(bytes - skew);
        selector = 0x3210 + 0x1111 * skew;
    }
    MR_MEMBER uint32_t word(int i) const { return byte_perm(words[i], words[i + 1], selector); }
    MR_MEMBER Words2 pair(int i) const { return {{word(2 * i), word(2 * i + 1)}}; }
};

constexpr uint32_t ONES = 0x01010101;

MR_DEVICE uint32_t u16(const uint8_t *from) {
    return load<uint16_t>(from);
}
MR_DEVICE float f16(const uint8_t *from) {
    return f16_float(u16(from));
}
MR_DEVICE Words2 aligned_pair(const uint8_t *from) {
    return {{load<uint32_t>(from), load<uint32_t>(from + 4)}};
}
MR_DEVICE uint32_t field(uint32_t word, int first, int count) {
    return word >> first & ((1u << count) - 1);
}

// The same field of each of eight bytes.
MR_DEVICE Words2 fields(Words2 bytes, int first, int count) {
    uint32_t mask = ONES * ((1u << count) - 1);
    return {{bytes.v[0] >> first & mask, bytes.v[1] >> first & mask}};
}

MR_DEVICE Words2 join(Words2 low, Words2 high, int shift) {
    return {{low.v[0] | high.v[0] << shift, low.v[1] | high.v[1] << shift}};
}

// Eight bits, one to a byte.
MR_DEVICE Words2 spread(uint32_t bits) {
    return {{(bits & 15) * 0x00204081 & ONES, (bits >> 4 & 15) * 0x00204081 & ONES}};
}

// Negates the bytes whose bit is set in `bits`. No codebook holds a zero, so adding one never carries.
MR_DEVICE Words2 with_signs(Words2 magnitudes, uint32_t bits) {
    Words2 negative = spread(bits);
    return {{(magnitudes.v[0] ^ negative.v[0] * 255) + negative.v[0],
             (magnitudes.v[1] ^ negative.v[1] * 255) + negative.v[1]}};
}

MR_DEVICE uint32_t with_parity(uint32_t seven) {
    return seven | (popcount(seven) & 1) << 7;
}
MR_DEVICE Words2 entry(uint64_t bytes) {
    return {{(uint32_t)bytes, (uint32_t)(bytes >> 32)}};
}

// IQ4's sixteen values, and the doubled values of E2M1.
#define MR_IQ4_VALUES (Words4{{0xbfad9881, 0xf6eaddcf, 0x26190d01, 0x71594535}})
#define MR_FP4_VALUES (Words4{{0x03020100, 0x0c080604, 0xfdfeff00, 0xf4f8fafc}})

// IQ4's values for the four nibbles in the low half of `nibbles`.
MR_DEVICE uint32_t iq4_values(uint32_t nibbles) {
    return look_up_half(MR_IQ4_VALUES, nibbles);
}

MR_DEVICE Words2 iq4_codes(Words2 bytes, bool upper) {
    return {{look_up_nibbles(MR_IQ4_VALUES, bytes.v[0], upper),
             look_up_nibbles(MR_IQ4_VALUES, bytes.v[1], upper)}};
}

MR_DEVICE Words2 fp4_codes(Words2 bytes, bool upper) {
    return {{look_up_nibbles(MR_FP4_VALUES, bytes.v[0], upper),
             look_up_nibbles(MR_FP4_VALUES, bytes.v[1], upper)}};
}

// The low seven bits of an E4M3 number: a half with the same fields is 2^-8 of it.
MR_DEVICE float e4m3_magnitude(uint32_t byte) {
    return 256 * f16_float((byte & 0x7f) << 7);
}

// IQ1's codes, scaled by 8: the codebook's -1, 0 or 1, plus or minus a delta of 1/8.
MR_DEVICE Words2 iq1_codes(uint32_t index, bool down) {
    Words2 trits = entry(IQ1_GRID[index]);
    uint32_t shift = down ? ONES * 0x7f : ONES * 0x81; // with 128 on top, so that no byte carries
    Words2 codes;
    MR_UNROLL
    for (int i = 0; i < 2; i++)
        codes.v[i] = ((((trits.v[i] & ONES * 3) + ONES) & ONES * 3) * 8 + shift - ONES * 8) ^ ONES * 0x80;
    return codes;
}

MR_DEVICE Octet octet(Words2 codes, float scale, float offset = 0) {
    return {codes.v[0], codes.v[1], scale, offset};
}

// The integer sub-scales that multiply a block's scale in group `s`.
MR_DEVICE int iq4_scale(const uint8_t *b, int s) {
    Words2 head = load<Words2>(b);
    return (int)(field(head.v[1], 4 * s, 4) | field(head.v[0], 16 + 2 * s, 2) << 4) - 32;
}

MR_DEVICE int q3_scale(const uint8_t *b, int s, int half) {
    return (int)(field(u16(b + 96 + 2 * (s & 3)), 8 * half + (s & 4), 4) |
                 field(u16(b + 104 + 2 * (s & 1)), 8 * half + (s & 6), 2) << 4) -
           32;
}

// Q4_K and Q5_K have two: for the scale, and for the minimum.
MR_DEVICE Words2 k_scales(const uint8_t *b, int s) {
    Words4 head = load<Words4>(b);
    int shift = 8 * (s & 3);
    uint32_t x = head.v[1] >> shift, y = head.v[2] >> shift, z = head.v[3] >> shift;
    return {{s < 4 ? x & 63 : (z & 15) | (x >> 2 & 48), s < 4 ? y & 63 : (z >> 4 & 15) | (y >> 2 & 48)}};
}

MR_DEVICE Octet k_octet(Words2 codes, uint32_t halves, Words2 scales) {
    return octet(codes, f16_float(halves) * (float)scales.v[0], f16_float(halves >> 16) * (float)scales.v[1]);
}

// Bytes of `table` for the eight 2-bit codes in one half of `word`.
MR_DEVICE Words2 look_up_pairs(uint32_t table, uint32_t word, int half) {
    uint32_t evens = byte_perm(table, 0, (word & 0x33333333) >> 16 * half);
    uint32_t odds = byte_perm(table, 0, (word >> 2 & 0x33333333) >> 16 * half);
    return {{byte_perm(evens, odds, 0x5140), byte_perm(evens, odds, 0x7362)}};
}

// Eight values of a type with SIGN_BITS. The low byte of `signs` has those of the negative ones.
struct SignedOctet {
    Words2 magnitudes;
    uint32_t signs;
    float scale;
};

// For those types, the first part of unpack_octet.
template <int T>
MR_DEVICE SignedOctet unpack_magnitudes(const uint8_t *row, uint32_t group, int l) {
    constexpr uint32_t GROUPS = Block<T>::VALUES / MR_K_GROUP;
    const uint8_t *b = row + group / GROUPS * Block<T>::BYTES;
    const int s = group % GROUPS, half = l >> 1;

    if constexpr (T == MR_IQ2_XXS) {
        Words2 w = Unaligned(b + 2 + 8 * s).pair(0);
        return {entry(IQ2_XXS_GRID[field(w.v[0], 8 * l, 8)]), with_parity(field(w.v[1], 7 * l, 7)),
                0.125f * f16(b) * (float)(2 * (w.v[1] >> 28) + 1)};
    } else if constexpr (T == MR_IQ2_XS) {
        uint32_t w = u16(b + 2 + 8 * s + 2 * l);
        return {entry(IQ2_XS_GRID[w & 511]), with_parity(w >> 9),
                0.125f * f16(b) * (float)(2 * field(b[66 + s], 4 * half, 4) + 1)};
    } else if constexpr (T == MR_IQ2_S) {
        uint32_t index = field(Unaligned(b + 2 + 4 * s).word(0), 8 * l, 8) | field(b[66 + s], 2 * l, 2) << 8;
        return {entry(IQ2_S_GRID[index]), Unaligned(b + 34 + 4 * s).word(0) >> 8 * l,
                0.125f * f16(b) * (float)(2 * field(b[74 + s], 4 * half, 4) + 1)};
    } else if constexpr (T == MR_IQ3_XXS) {
        uint32_t indices = u16(b + 2 + 8 * s + 2 * l), w = Unaligned(b + 66 + 4 * s).word(0);
        return {{{IQ3_XXS_GRID[indices & 255], IQ3_XXS_GRID[indices >> 8]}},
                with_parity(field(w, 7 * l, 7)),
                0.25f * f16(b) * (float)(2 * (w >> 28) + 1)};
    } else {
        static_assert(T == MR_IQ3_S);
        uint32_t indices = u16(b + 2 + 8 * s + 2 * l), high = b[66 + s] >> 2 * l;
        return {{{IQ3_S_GRID[(indices & 255) | (high & 1) << 8], IQ3_S_GRID[indices >> 8 | (high & 2) << 7]}},
                Unaligned(b + 74 + 4 * s).word(0) >> 8 * l,
                f16(b) * (float)(2 * field(b[106 + (s >> 1)], 4 * (s & 1), 4) + 1)};
    }
}

// Octet `l` of group `group` of a row. With a constant `l` the four octets of a group share their work.
template <int T>
MR_DEVICE Octet unpack_octet(const uint8_t *row, uint32_t group, int l) {
    constexpr uint32_t GROUPS = Block<T>::VALUES / MR_K_GROUP;
    const uint8_t *b = row + group / GROUPS * Block<T>::BYTES;
    const int s = group % GROUPS, half = l >> 1, odd = l & 1;

    if constexpr (T == MR_Q2_0) {
        return octet(look_up_pairs(0x03020100, Unaligned(b + 2 + 8 * s).word(half), odd), f16(b));
    } else if constexpr (T == MR_Q4_0) {
        return octet(fields(Unaligned(b + 2).pair(odd), 4 * half, 4), f16(b));
    } else if constexpr (T == MR_Q4_1) {
        return octet(fields(aligned_pair(b + 4 + 8 * odd), 4 * half, 4), f16(b), -f16(b + 2));
    } else if constexpr (T == MR_Q5_0) {
        Words2 low = fields(Unaligned(b + 6).pair(odd), 4 * half, 4);
        return octet(join(low, spread(b[2 + l]), 4), f16(b));
    } else if constexpr (T == MR_Q5_1) {
        Words2 low = fields(load<Words2>(b + 8 + 8 * odd), 4 * half, 4);
        return octet(join(low, spread(b[4 + l]), 4), f16(b), -f16(b + 2));
    } else if constexpr (T == MR_Q8_0) {
        return octet(Unaligned(b + 2).pair(l), f16(b));
    } else if constexpr (T == MR_IQ4_NL) {
        return octet(iq4_codes(Unaligned(b + 2).pair(odd), half), f16(b));
    } else if constexpr (T == MR_MXFP4) { // a subnormal scale becomes 0
        return octet(fp4_codes(Unaligned(b + 1, 1).pair(odd), half),
                     bits_float((uint32_t)(b[0] - imin(b[0], 1)) << 23));
    } else if constexpr (T == MR_NVFP4) {
        uint32_t scale = b[2 * s + half];
        return octet(fp4_codes(aligned_pair(b + 4 + 16 * s + 8 * half), odd),
                     0.5f * e4m3_magnitude(scale == 0x7f ? 0 : scale));
    } else if constexpr (T == MR_IQ4_XS) {
        return octet(iq4_codes(load<Words2>(b + 8 + 16 * s + 8 * odd), half),
                     f16_float(load<Words2>(b).v[0]) * (float)iq4_scale(b, s));
    } else if constexpr (T == MR_Q2_K) {
        uint32_t scales = b[2 * s + half];
        return octet(fields(aligned_pair(b + 16 + 32 * (s >> 2) + 8 * l), 2 * (s & 3), 2),
                     f16(b + 80) * (float)(scales & 15), f16(b + 82) * (float)(scales >> 4));
    } else if constexpr (T == MR_Q3_K) {
        Words2 low = fields(Unaligned(b + 32 + 32 * (s >> 2)).pair(l), 2 * (s & 3), 2);
        return octet(join(low, fields(Unaligned(b).pair(l), s, 1), 2),
                     f16(b + 108) * (float)q3_scale(b, s, half));
    } else if constexpr (T == MR_Q4_K) {
        return k_octet(fields(load<Words2>(b + 16 + 32 * (s >> 1) + 8 * l), 4 * (s & 1), 4),
                       load<Words4>(b).v[0], k_scales(b, s));
    } else if constexpr (T == MR_Q5_K) {
        Words2 low = fields(load<Words2>(b + 48 + 32 * (s >> 1) + 8 * l), 4 * (s & 1), 4);
        return k_octet(join(low, fields(load<Words2>(b + 16 + 8 * l), s, 1), 4), load<Words4>(b).v[0],
                       k_scales(b, s));
    } else if constexpr (T == MR_Q6_K) {
        Words2 low = fields(Unaligned(b + 64 * (s >> 2) + 32 * (s & 1)).pair(l), 2 * (s & 2), 4);
        Words2 high = fields(Unaligned(b + 128 + 32 * (s >> 2)).pair(l), 2 * (s & 3), 2);
        return octet(join(low, high, 4), f16(b + 208) * (float)(int8_t)b[192 + 2 * s + half]);
    } else if constexpr (Format<T>::SIGN_BITS) {
        const SignedOctet w = unpack_magnitudes<T>(row, group, l);
        return octet(with_signs(w.magnitudes, w.signs), w.scale);
    } else if constexpr (T == MR_IQ1_S) {
        uint32_t w = u16(b + 34 + 2 * s);
        return octet(iq1_codes(b[2 + 4 * s + l] | field(w, 3 * l, 3) << 8, w >> 15),
                     0.125f * f16(b) * (float)(2 * field(w, 12, 3) + 1));
    } else {
        static_assert(T == MR_IQ1_M, "a block type without a decoder");
        uint32_t w = field(b[32 + 2 * s + half], 4 * odd, 4);
        Words2 tail = load<Words2>(b + 48);
        uint32_t d = field(tail.v[0], 12, 4) | tail.v[0] >> 28 << 4 | field(tail.v[1], 12, 4) << 8 |
                     tail.v[1] >> 28 << 12;
        uint32_t scale = field(u16(b + 48 + (s & 6)), 6 * (s & 1) + 3 * half, 3);
        return octet(iq1_codes(b[4 * s + l] | (w & 7) << 8, w >> 3),
                     0.125f * f16_float(d) * (float)(2 * scale + 1));
    }
}

// Dequantises an octet. A code becomes a float by way of the low byte of 2^23, which is faster than a
// conversion instruction.
template <int T>
MR_DEVICE void dequantize_octet(const Octet &octet, float (&x)[8]) {
    MR_UNROLL
    for (int i = 0; i < 8; i++) {
        uint32_t codes = (i < 4 ? octet.low : octet.high) ^ ONES * 0x80;
        float code =
            bits_float(byte_perm(codes, 0x4b000000, 0x7440 + i % 4)) - (8388608.0f + 128 + Format<T>::BIAS);
        x[i] = Format<T>::OFFSET ? fma_f32(code, octet.scale, -octet.offset) : code * octet.scale;
    }
}

template <int T>
MR_DEVICE float narrow_float(uint32_t bits) {
    return T == MR_F16 ? f16_float(bits) : bits_float(bits << 16);
}

template <int T>
MR_DEVICE void widen(const Words4 &pairs, float (&x)[8]) {
    MR_UNROLL
    for (int i = 0; i < 8; i++)
        x[i] = narrow_float<T>(pairs.v[i / 2] >> i % 2 * 16);
}

// Dequantises values `first` to `first + 7` of a row that consists of whole, aligned octets.
template <int T>
MR_DEVICE void whole_octet(const uint8_t *row, int first, float (&x)[8]) {
    if constexpr (T == MR_F32) {
        load_floats(reinterpret_cast<const float *>(row) + first, x);
    } else if constexpr (Block<T>::VALUES == 1) {
        widen<T>(load<Words4>(row + 2 * first), x);
    } else {
        dequantize_octet<T>(unpack_octet<T>(row, first / MR_K_GROUP, first / 8 % 4), x);
    }
}

// The same from a float row of any length, with zeros from `end` on.
template <int T>
MR_DEVICE void float_octet(const uint8_t *row, int first, int end, float (&x)[8]) {
    const uint8_t *from = row + first * Block<T>::BYTES;
    if (first + 8 <= end && reinterpret_cast<uintptr_t>(from) % 16 == 0)
        return whole_octet<T>(row, first, x);
    MR_UNROLL
    for (int i = 0; i < 8; i++)
        x[i] = first + i >= end ? 0
               : T == MR_F32    ? load<float>(from + 4 * i)
                                : narrow_float<T>(u16(from + 2 * i));
}

// The same for any type.
MR_DEVICE void any_octet(uint32_t type, const uint8_t *row, int first, int end, float (&x)[8]) {
    MR_UNROLL
    for (int i = 0; i < 8; i++)
        x[i] = 0;
    if (first >= end)
        return;
    with_float_type(type, [&](auto format) { float_octet<decltype(format)::TYPE>(row, first, end, x); });
    with_block_type(type, [&](auto format) { whole_octet<decltype(format)::TYPE>(row, first, x); });
}

MR_DEVICE const uint8_t *matrix_row(const mr_k_matrix &matrix, int row) {
    return matrix.data + (size_t)row * matrix.row_bytes;
}

#endif
