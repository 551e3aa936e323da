// The look-ups of IQ2 and IQ3 for decode, where they are most of an expert's work. The tables lie at the
// start of shared memory, in entries of one word, since the lanes' random reads collide the more, the wider
// they are. Signs are applied by the permute instruction, whose form differs between NVIDIA and AMD.
#ifndef MR_KERNELS_CODEBOOKS_H
#define MR_KERNELS_CODEBOOKS_H

#include "expert_args.h"
#include "formats.h"

template <int T>
constexpr bool IS_IQ2 = T == MR_IQ2_XXS || T == MR_IQ2_XS || T == MR_IQ2_S;
// Seven sign bits are stored for an octet, and the eighth makes their parity even.
template <int T>
constexpr bool SEVEN_SIGNS = T == MR_IQ2_XXS || T == MR_IQ2_XS || T == MR_IQ3_XXS;
// An index's bits beyond its low byte.
template <int T>
constexpr int HIGH_BITS = T == MR_IQ2_S ? 2 : T == MR_IQ2_XS || T == MR_IQ3_S;

// Nibble n of a word belongs to weight NIBBLE_ORDER >> 4 n of an octet. It is the order in which signed_codes
// can spread sign bits over nibbles, or take nibbles apart.
template <int T>
#if defined(__HIP__)
constexpr uint32_t NIBBLE_ORDER = 0x73625140;
#else
constexpr uint32_t NIBBLE_ORDER = SEVEN_SIGNS<T> ? 0x73625140 : 0x40516273;
#endif

// An entry of IQ2 has a nibble for each of eight weights, which says whether its magnitude is 8, 25 or 43.
// One of IQ3 is ggml's: four magnitudes. An entry of `signs` has bit 2 set in the nibbles of negative
// weights.
//
// One dp4a picks an index's bytes out of a word and makes an offset of them. So the high bits of an index
// come lowest here, and a byte counts from -128. IQ2_XXS has its signs twice, so that the index may be a byte
// with any top bit.
template <int T>
struct alignas(16) Codebook {
    static constexpr int SIGNS = SEVEN_SIGNS<T> && T != MR_IQ2_XXS ? 128 : 256;
    static constexpr int ENTRIES = MR_K_CODEBOOK_BYTES(T) / 4 - SIGNS;
    uint32_t entries[ENTRIES], signs[SIGNS];
};

template <int T, class Entry, size_t N>
constexpr Codebook<T> make_codebook(const Entry (&grid)[N]) {
    static_assert(N == Codebook<T>::ENTRIES);
    Codebook<T> book = {};
    for (size_t i = 0; i < N; i++) {
        uint32_t &entry = book.entries[(i % 256 ^ 128) << HIGH_BITS<T> | i / 256];
        entry = IS_IQ2<T> ? 0 : (uint32_t)grid[i];
        for (int n = 0; IS_IQ2<T> && n < 8; n++)
            entry |= (uint32_t)((uint64_t)grid[i] >> (NIBBLE_ORDER<T> >> 4 * n & 7) * 8 & 255) / 16 << 4 * n;
    }
    for (uint32_t i = 0; i < Codebook<T>::SIGNS; i++) {
        const uint32_t parity = 0x6996 >> ((i ^ (i >> 4 & 7)) & 15) & 1;
        const uint32_t bits = SEVEN_SIGNS<T> ? (i & 127) | parity << 7 : i;
        uint32_t &entry = book.signs[T == MR_IQ2_XS ? i ^ 64 : SEVEN_SIGNS<T> ? i : i ^ 128];
        for (int n = 0; n < 8; n++)
            entry |= (bits >> (NIBBLE_ORDER<T> >> 4 * n & 7) & 1) << (4 * n + 2);
    }
    return book;
}

MR_TABLE auto IQ2_XXS_BOOK = make_codebook<MR_IQ2_XXS, uint64_t>({
#include "format/codebooks/iq2_xxs.inc"
});
MR_TABLE auto IQ2_XS_BOOK = make_codebook<MR_IQ2_XS, uint64_t>({
#include "format/codebooks/iq2_xs.inc"
});
MR_TABLE auto IQ2_S_BOOK = make_codebook<MR_IQ2_S, uint64_t>({
#include "format/codebooks/iq2_s.inc"
});
MR_TABLE auto IQ3_XXS_BOOK = make_codebook<MR_IQ3_XXS, uint32_t>({
#include "format/codebooks/iq3_xxs.inc"
});
MR_TABLE auto IQ3_S_BOOK = make_codebook<MR_IQ3_S, uint32_t>({
#include "format/codebooks/iq3_s.inc"
});

template <int T>
MR_DEVICE const uint8_t *codebook_bytes() {
    const void *book = T == MR_IQ2_XXS   ? (const void *)&IQ2_XXS_BOOK
                       : T == MR_IQ2_XS  ? (const void *)&IQ2_XS_BOOK
                       : T == MR_IQ2_S   ? (const void *)&IQ2_S_BOOK
                       : T == MR_IQ3_XXS ? (const void *)&IQ3_XXS_BOOK
                                         : (const void *)&IQ3_S_BOOK;
    return static_cast<const uint8_t *>(book);
}

// shared_memory() + offset, except in a portable kernel. On AMD that memory starts at 0, which the compiler
// learns too late to drop an addition from each load.
MR_DEVICE const uint8_t *shared_at(uint32_t offset) {
#if defined(__HIP__)
    return (const uint8_t *)(const __attribute__((address_space(3))) uint8_t *)(uintptr_t)offset;
#else
    return shared_memory() + offset;
#endif
}

#if defined(__HIP__)

MR_DEVICE uint32_t shared_offset(const uint8_t *bytes) {
    return (uint32_t)(uintptr_t)(const __attribute__((address_space(3))) uint8_t *)bytes;
}

// Returns `value`, which the compiler then cannot take apart. Unlike `opaque`, this costs nothing if unused.
MR_DEVICE uint32_t whole(uint32_t value) {
    asm("" : "+v"(value));
    return value;
}

#endif

MR_DEVICE uint32_t table_word(uint32_t offset) {
    return load<uint32_t>(shared_at(offset));
}

// dp4a with two constants. For gfx10 the compiler would choose the form that adds in place, after a move.
MR_DEVICE uint32_t offset_from(uint32_t bytes, uint32_t factors, int base) {
#ifdef __GFX10__
    uint32_t offset;
    asm("v_dot4_i32_i8 %0, %1, %2, %3" : "=v"(offset) : "v"(bytes), "s"(factors), "s"(base));
    return offset;
#else
    return dp4a(bytes, factors, base);
#endif
}

// The same for a dp4a that starts a sum.
MR_DEVICE int first_dp4a(uint32_t x, uint32_t y) {
#ifdef __GFX10__
    int sum;
    asm("v_dot4_i32_i8 %0, %1, %2, 0" : "=v"(sum) : "v"(x), "v"(y));
    return sum;
#else
    return dp4a(x, y, 0);
#endif
}

// The entry whose index has byte `low` of `bytes` as its low byte. Its high bits are in byte `high`, from bit
// `shift` on and with no others.
template <int T>
MR_DEVICE uint32_t codebook_entry(uint32_t bytes, int low, int high = 0, int shift = 0) {
    constexpr uint32_t PITCH = 4 << HIGH_BITS<T>;
    return table_word(
        offset_from(bytes, PITCH << 8 * low | (HIGH_BITS<T> ? 4 >> shift << 8 * high : 0), 128 * PITCH));
}

// The entries for four low bytes. Their high bits follow each other in byte `at` of `highs`, from bit `shift`
// on.
template <int T>
MR_DEVICE Words4 four_entries(uint32_t lows, uint32_t highs = 0, int at = 0, int shift = 0) {
    constexpr int H = HIGH_BITS<T>;
    constexpr uint32_t MASK = 0xffff | ((1 << H) - 1) * (1 << 16 | 1 << (24 + H));
    Words4 entries;
    MR_UNROLL
    for (int i = 0; i < 4; i += 2) {
        const uint32_t two =
            byte_perm(lows, highs >> (shift + H * i), 0x4410 + 0x11 * i + 0x1100 * at) & MASK;
        entries.v[i] = H ? codebook_entry<T>(two, 0, 2, 0) : codebook_entry<T>(lows, i);
        entries.v[i + 1] = H ? codebook_entry<T>(two, 1, 3, H) : codebook_entry<T>(lows, i + 1);
    }
    return entries;
}

// IQ2's magnitudes, and then their negatives.
constexpr uint32_t IQ2_POSITIVE = 0x002b1908, IQ2_NEGATIVE = 0x00d5e7f8;

// Negates four bytes, none of which is zero.
MR_DEVICE uint32_t negated(uint32_t bytes) {
    return 0x01010100 - bytes;
}

// signed_codes gives an octet's codes, from its entry or two and its sign bits, which start at bit `at` of
// `word`. Code i is that of weight OCTET_ORDER >> 4 i.
#if defined(__HIP__)

template <int T>
constexpr uint32_t OCTET_ORDER = 0x76543210;
template <int T>
constexpr int USED_BYTES = sizeof(Codebook<T>);

template <int T>
MR_DEVICE Words2 signed_codes(uint32_t first, uint32_t second, uint32_t word, int at) {
    // The shift that makes an offset of one octet's seven bits takes those of the next but one to byte 2.
    const uint32_t offset = T == MR_IQ2_XS ? offset_from(word & 0xfe00fe00, 2 << (at - 1), 256)
                            : T == MR_IQ2_XXS && at >= 14
                                ? offset_from(at == 14 ? word << 2 : word >> 5, 4 << 16, 512)
                            : SEVEN_SIGNS<T> ? 4 * field(word, at, 7)
                                             : offset_from(word, 4 << at, 512);
    __builtin_assume(offset < 1024);
    const uint32_t signs = table_word(sizeof Codebook<T>::entries + offset);
    if (IS_IQ2<T>)
        return {{__builtin_amdgcn_perm(IQ2_NEGATIVE, IQ2_POSITIVE, (first | signs) & 7 * ONES),
                 __builtin_amdgcn_perm(IQ2_NEGATIVE, IQ2_POSITIVE, (first | signs) >> 4 & 7 * ONES)}};
    return {{__builtin_amdgcn_perm(negated(first), first, (signs & 4 * ONES) | 0x03020100),
             __builtin_amdgcn_perm(negated(second), second, (signs >> 4 & 4 * ONES) | 0x03020100)}};
}

#else // Here shared memory is the bottleneck, so the signs are computed.

template <int T>
constexpr uint32_t OCTET_ORDER = IS_IQ2<T> ? NIBBLE_ORDER<T> : 0x76543210;
template <int T>
constexpr int USED_BYTES = sizeof Codebook<T>::entries;

template <int T>
MR_DEVICE Words2 signed_codes(uint32_t first, uint32_t second, uint32_t word, int at) {
    // A product lays copies of the bits side by side, so that each bit that is wanted falls in its place.
    constexpr bool SEVEN = SEVEN_SIGNS<T>;
    constexpr uint32_t COPIES =
        SEVEN ? 1 + (1 << 7) + (1 << 14) + (1 << 21) : 1 + (1 << 9) + (1 << 18) + (1 << 27);
    const uint32_t bits = SEVEN ? field(word, at, 7) : dp4a(word ^ 128 * ONES, 1 << at, 128);
    const uint32_t parity = SEVEN ? popcount(bits) : 0;
    if (IS_IQ2<T>) {
        const uint32_t signs = SEVEN ? bits * (COPIES << 2) + (parity << 30) : bits * COPIES >> 1;
        const uint32_t nibbles = first | (signs & 0x44444444), positive = in_register(IQ2_POSITIVE);
        return {
            {byte_perm(positive, IQ2_NEGATIVE, nibbles), byte_perm(positive, IQ2_NEGATIVE, nibbles >> 16)}};
    }
    auto apply = [](uint32_t magnitudes, uint32_t tops) {
        // A selector from 8 on fills a byte with the top bit of another.
        const uint32_t mask = byte_perm(tops, 0, SEVEN ? 0xba98 : 0x89ab);
        return T == MR_IQ3_S ? magnitudes ^ (mask & 0xfe * ONES) // its magnitudes are odd
                             : (magnitudes & ~mask) | (negated(magnitudes) & mask);
    };
    return {{apply(first, bits * (COPIES << (SEVEN ? 7 : 4))),
             apply(second, SEVEN ? bits * ((COPIES & 0x1fffff) << 3) + (parity << 31) : bits * COPIES)}};
}

#endif

#endif
