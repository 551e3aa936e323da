// How the routed experts' decode kernels unpack a lane's span of a row: one or two groups, in shared memory
// as the file has them. The order of a group's products is free, so each type unpacks its codes in the order
// that is cheapest, and the activations are arranged to match.
#ifndef MR_KERNELS_SPANS_H
#define MR_KERNELS_SPANS_H

#include "codebooks.h"
#include "dot.h"

// What a type with an unpacking of its own may replace.
template <int T>
struct SpanDefaults {
    static constexpr int OCTETS = 4; // of codes, that a group unpacks to
    // Whether 16 activations that are arranged together are octets 0 and 2 or 1 and 3, and not a half.
    static constexpr bool ALTERNATE = false;
    static constexpr float FACTOR = 1; // that the scales leave out

    // Puts 16 activations in the order of the codes.
    static MR_MEMBER Words4 arrange(const Words4 &codes) { return codes; }
    // What is kept of the activations' mr_k_group.
    static MR_MEMBER Words2 header(const Words2 &group) { return group; }
    // Returns sum + w . x.
    static MR_MEMBER float add(const Octet (&w)[4], const InputGroup &x, float sum) {
        return x.add<T>(w, sum);
    }
};

// Span `index` of a row. T is the type of the weights, and KERNEL the type that the kernel is made for.
template <int T, int KERNEL = T, bool CODEBOOK = (MR_K_CODEBOOK_BYTES(KERNEL) > 0)>
struct Span : SpanDefaults<T> {
    const uint8_t *row;
    uint32_t index;

    MR_MEMBER Span(const uint8_t *row, uint32_t index) : row(row), index(index) {}

    // Goes N spans further. Where those are whole blocks, the place in a block stays the same.
    template <int N>
    MR_MEMBER void advance() {
        if (N * MR_K_GROUP % Block<T>::VALUES == 0)
            row += N * MR_K_GROUP / Block<T>::VALUES * Block<T>::BYTES;
        else
            index += N;
    }

    // The codes and scales of one of the span's groups.
    MR_MEMBER void unpack(int, Octet *w) const {
        MR_UNROLL
        for (int l = 0; l < 4; l++)
            w[l] = unpack_octet<T>(row, index, l);
    }
};

// The words in N spans. They are whole blocks and whole words, so that a lane keeps its place in both.
template <int T, int N>
MR_DEVICE int words_in() {
    constexpr int VALUES = N * MR_K_SPAN_GROUPS(T) * MR_K_GROUP,
                  BYTES = VALUES / Block<T>::VALUES * Block<T>::BYTES;
    static_assert(VALUES % Block<T>::VALUES == 0 && BYTES % 4 == 0);
    return BYTES / 4;
}

// A span that is one block: a scale and four words of codes. The scale is an f16, or MXFP4's exponent.
template <int T>
struct BlockSpan : SpanDefaults<T> {
    static constexpr int SCALE_BYTES = Block<T>::BYTES - 16;
    Unaligned block;

    MR_MEMBER BlockSpan(const uint8_t *row, uint32_t index)
        : block(row + index * Block<T>::BYTES, SCALE_BYTES) {}

    template <int N>
    MR_MEMBER void advance() {
        block.words += words_in<T, N>();
    }

    MR_MEMBER float scale(int = 0) const {
        if (T != MR_MXFP4)
            return f16_float(block.word(0));
        const uint32_t exponent = byte_perm(block.words[0], 0, (block.selector & 3) | 0x4440);
        return bits_float(((exponent > 1 ? exponent : 1) - 1) << 23); // a subnormal scale becomes 0
    }
    MR_MEMBER uint32_t word(int i) const {
        return byte_perm(block.words[i], block.words[i + 1], block.selector + 0x1111 * SCALE_BYTES);
    }
};

// NVFP4's block is two spans, and has an E4M3 scale for each half of a span.
template <>
struct BlockSpan<MR_NVFP4> : SpanDefaults<MR_NVFP4> {
    static constexpr float FACTOR = 128; // e4m3_magnitude's 256, for values that are doubled
    const uint8_t *scales, *codes;

    MR_MEMBER BlockSpan(const uint8_t *row, uint32_t index)
        : scales(row + index / 2 * Block<MR_NVFP4>::BYTES + index % 2 * 2),
          codes(scales + 4 + index % 2 * 14) {}

    template <int N>
    MR_MEMBER void advance() {
        scales += 4 * words_in<MR_NVFP4, N>();
        codes += 4 * words_in<MR_NVFP4, N>();
    }

    MR_MEMBER float scale(int half) const {
        const uint32_t byte = field(u16(scales), 8 * half, 8);
        return f16_float(byte == 0x7f ? 0 : (byte & 0x7f) << 7);
    }
    MR_MEMBER uint32_t word(int i) const { return load<uint32_t>(codes + 4 * i); }
};

// A mask takes four codes out of a word: those of weights j, j + 4, j + 8 and j + 12. For odd j they stay
// four times too large, which saves a shift.
template <>
struct Span<MR_Q2_0, MR_Q2_0, false> : BlockSpan<MR_Q2_0> {
    static constexpr float FACTOR = 0.25f;

    MR_MEMBER Span(const uint8_t *row, uint32_t index) : BlockSpan(row, index) {}

    MR_MEMBER void unpack(int group, Octet *w) const {
        MR_UNROLL
        for (int l = 0; l < 4; l += 2) {
            const uint32_t codes = word(2 * group + l / 2);
            w[l] = {codes & 3 * ONES, codes & 12 * ONES, scale(), 0};
            w[l + 1] = {codes >> 4 & 3 * ONES, codes >> 4 & 12 * ONES, scale(), 0};
        }
    }

    static MR_MEMBER Words4 arrange(const Words4 &x) {
        const uint32_t a = byte_perm(x.v[0], x.v[1], 0x5140), b = byte_perm(x.v[2], x.v[3], 0x5140);
        const uint32_t c = byte_perm(x.v[0], x.v[1], 0x7362), d = byte_perm(x.v[2], x.v[3], 0x7362);
        return {{byte_perm(a, b, 0x5410), byte_perm(a, b, 0x7632), byte_perm(c, d, 0x5410),
                 byte_perm(c, d, 0x7632)}};
    }

    // The scale, and what the codes' bias adds to a product.
    static MR_MEMBER Words2 header(const Words2 &group) {
        return {{group.v[0], (uint32_t)(-(int16_t)group.v[1] - ((int)group.v[1] >> 16))}};
    }

    static MR_MEMBER float add(const Octet (&w)[4], const InputGroup &x, float sum) {
        int evens = (int)x.header.v[1], odds = 0;
        MR_UNROLL
        for (int l = 0; l < 4; l++) {
            evens = dp4a(w[l].low, x.codes[l / 2].v[l % 2 * 2], evens);
            odds = dp4a(w[l].high, x.codes[l / 2].v[l % 2 * 2 + 1], odds);
        }
        return fma_f32(w[0].scale * (float)(4 * evens + odds), bits_float(x.header.v[0]), sum);
    }
};

// In a NibbleSpan each nibble names one of 16 values. Byte j holds weights j and j + 16, or where each half
// of the group has a scale, weights j and j + 8 of its half.
#if defined(__HIP__)

template <int T>
struct NibbleSpan : BlockSpan<T> {
    MR_MEMBER NibbleSpan(const uint8_t *row, uint32_t index) : BlockSpan<T>(row, index) {}

    MR_MEMBER void unpack(int, Octet *w) const {
        MR_UNROLL
        for (int l = 0; l < 4; l++) {
            const int pair = Format<T>::HALVES ? l / 2 : l % 2, upper = Format<T>::HALVES ? l % 2 : l / 2;
            const Words2 bytes = {{this->word(2 * pair), this->word(2 * pair + 1)}};
            w[l] =
                octet(T == MR_IQ4_NL ? iq4_codes(bytes, upper) : fp4_codes(bytes, upper), this->scale(l / 2));
        }
    }
};

#else

// NVIDIA's permute looks four nibbles up among eight bytes, and gives 0 for a nibble from 8 on if those bytes
// are positive. So four octets have the magnitudes of the eight negative values, and four more the positive
// ones, each with zeros for the others. Multiplying both is cheaper than merging them.
template <int T>
struct NibbleSpan : BlockSpan<T> {
    static constexpr int OCTETS = 8;
    static constexpr bool ALTERNATE = !Format<T>::HALVES;

    MR_MEMBER NibbleSpan(const uint8_t *row, uint32_t index) : BlockSpan<T>(row, index) {}

    // IQ4's negative values come first. E2M1's come last, and have the magnitudes of its positive ones.
    MR_MEMBER void unpack(int, Octet *w) const {
        constexpr bool IQ4 = T == MR_IQ4_NL;
        constexpr Words4 VALUES = IQ4 ? MR_IQ4_VALUES : MR_FP4_VALUES;
        const Words2 first = {
            {IQ4 ? negated(VALUES.v[0]) : VALUES.v[0], IQ4 ? negated(VALUES.v[1]) : VALUES.v[1]}};
        const Words2 last = IQ4 ? Words2{{VALUES.v[2], VALUES.v[3]}} : first;
        auto look_up = [](const Words2 &table, uint32_t nibbles, float scale) {
            return Octet{byte_perm(in_register(table.v[0]), table.v[1], nibbles),
                         byte_perm(in_register(table.v[0]), table.v[1], nibbles >> 16), scale, 0};
        };
        MR_UNROLL
        for (int l = 0; l < 4; l++) {
            const uint32_t nibbles = this->word(l);
            w[IQ4 ? l : l + 4] = look_up(first, nibbles, this->scale(l / 2));
            w[IQ4 ? l + 4 : l] = look_up(last, nibbles ^ 0x88888888, this->scale(l / 2));
        }
    }

    static MR_MEMBER Words4 arrange(const Words4 &x) {
        return {{byte_perm(x.v[0], x.v[2], 0x5140), byte_perm(x.v[0], x.v[2], 0x7362),
                 byte_perm(x.v[1], x.v[3], 0x5140), byte_perm(x.v[1], x.v[3], 0x7362)}};
    }

    static MR_MEMBER float add(const Octet (&w)[8], const InputGroup &x, float sum) {
        constexpr bool HALVES = Format<T>::HALVES;
        int dots[2][2] = {}; // by half and sign
        MR_UNROLL
        for (int l = 0; l < 8; l++) {
            const uint32_t *codes = x.codes[l / 2 % 2].v + l % 2 * 2;
            int &dot = dots[HALVES ? l / 2 % 2 : 0][l / 4];
            dot = dp4a(w[l].high, codes[1], dp4a(w[l].low, codes[0], dot));
        }
        float value = w[0].scale * (float)(dots[0][1] - dots[0][0]);
        if (HALVES)
            value = fma_f32(w[2].scale, (float)(dots[1][1] - dots[1][0]), value);
        return fma_f32(value, bits_float(x.header.v[0]), sum);
    }
};

#endif

#define MR_NIBBLE_SPAN(T)                                                                                    \
    template <>                                                                                              \
    struct Span<T, T, false> : NibbleSpan<T> {                                                               \
        MR_MEMBER Span(const uint8_t *row, uint32_t index) : NibbleSpan(row, index) {}                       \
    };
MR_NIBBLE_SPAN(MR_IQ4_NL)
MR_NIBBLE_SPAN(MR_MXFP4)
MR_NIBBLE_SPAN(MR_NVFP4)
#undef MR_NIBBLE_SPAN

// A block of IQ2 or IQ3 has an f16 scale d, and then arrays with an element for each of its eight groups. A
// nibble n gives a group, or half of one, the scale (2n + 1) d. CodebookSpan reads a span of two groups:
//
//   word(offset, each, i)   its word i, in the array at byte `offset` that has `each` words for a group
//   bytes(offset)           its part of an array that has a byte for a group
//   nibbles(offset)         the same for a nibble
//   top_scale(word)         the scale for a word's top nibble, divided by SCALE_FACTOR
//   nibble_scale(bytes, i)  the same for nibble i of two bytes
#if defined(__HIP__)

// Here vector instructions are the bottleneck.
template <int T>
struct CodebookSpan : SpanDefaults<T> {
    static constexpr float SCALE_FACTOR = T == MR_IQ2_XXS || T == MR_IQ3_XXS ? 0x1p18f : 0x1p21f;
    uint32_t block, nibbles_at, bytes_at, words_at[2]; // in shared memory
    uint32_t shift;

    // The compiler would otherwise add up each address from its parts in every turn of the loop.
    MR_MEMBER CodebookSpan(const uint8_t *row, uint32_t index) {
        const uint32_t first = index % 4 * 2; // group, in the block
        block = whole(shared_offset(row) + index / 4 * Block<T>::BYTES);
        nibbles_at = whole(block + first / 2);
        bytes_at = whole(block + first);
        words_at[0] = whole(((block + 2) & ~3U) + 4 * first);
        words_at[1] = whole(((block + 2) & ~3U) + 8 * first);
        shift = 8 * (block + 2);
    }

    template <int N>
    MR_MEMBER void advance() {
        const uint32_t step = 4 * words_in<T, N>();
        block += step;
        nibbles_at += step;
        bytes_at += step;
        words_at[0] += step;
        words_at[1] += step;
    }

    MR_MEMBER uint32_t word(int offset, int each, int i) const {
        const uint8_t *from = shared_at(words_at[each - 1]) + offset - 2 + 4 * i;
        return __builtin_amdgcn_alignbit(load<uint32_t>(from + 4), load<uint32_t>(from), shift);
    }
    MR_MEMBER uint32_t bytes(int offset) const { return u16(shared_at(bytes_at) + offset); }
    MR_MEMBER uint32_t nibbles(int offset) const { return shared_at(nibbles_at)[offset]; }

    // The f16 with the bits (2n + 1) << k is (2n + 1) / 2^(24 - k), for k up to 6. An FMA converts its
    // factors for free, from either half of a register.
    MR_MEMBER float scale(uint32_t pair, int k, int half) const {
        const uint32_t odd = whole((pair & 0x001e001e << k) | 0x00010001 << k);
        return fma_f32(f16_float(odd >> 16 * half), f16(shared_at(block)), 0);
    }
    MR_MEMBER float top_scale(uint32_t word) const { return scale(word >> 5, 6, 1); }
    MR_MEMBER float nibble_scale(uint32_t bytes, int i) const {
        return scale((T == MR_IQ3_S ? bytes : bytes | bytes << 8) << (i % 2 ? 0 : 4), 3, i / 2);
    }

    // InputGroup::add, with no move to start a sum.
    static MR_MEMBER float add(const Octet (&w)[4], const InputGroup &x, float sum) {
        constexpr int EACH = Format<T>::HALVES ? 2 : 4; // octets with one scale
        float value = 0;
        int dot = 0;
        MR_UNROLL
        for (int l = 0; l < 4; l++) {
            const uint32_t *codes = x.codes[l / 2].v + l % 2 * 2;
            dot = l % EACH ? dp4a(w[l].low, codes[0], dot) : first_dp4a(w[l].low, codes[0]);
            dot = dp4a(w[l].high, codes[1], dot);
            if (l % EACH == EACH - 1)
                value = l < EACH ? w[l].scale * (float)dot : fma_f32(w[l].scale, (float)dot, value);
        }
        return fma_f32(value, bits_float(x.header.v[0]), sum);
    }
};

#else

template <int T>
struct CodebookSpan : SpanDefaults<T> {
    static constexpr float SCALE_FACTOR = 1;
    const uint8_t *block;
    uint32_t first; // group, in the block
    Unaligned words;

    MR_MEMBER CodebookSpan(const uint8_t *row, uint32_t index)
        : block(row + index / 4 * Block<T>::BYTES), first(index % 4 * 2), words(block + 2) {}

    template <int N>
    MR_MEMBER void advance() {
        block += 4 * words_in<T, N>();
        words.words += words_in<T, N>();
    }

    MR_MEMBER uint32_t word(int offset, int each, int i) const {
        const uint32_t *from = words.words + each * first + (offset - 2) / 4 + i;
        return byte_perm(from[0], from[1], words.selector);
    }
    MR_MEMBER uint32_t bytes(int offset) const { return u16(block + offset + first); }
    MR_MEMBER uint32_t nibbles(int offset) const { return block[offset + first / 2]; }

    MR_MEMBER float scale(uint32_t nibble) const {
        return fma_f32((float)nibble, 2 * f16(block), f16(block));
    }
    MR_MEMBER float top_scale(uint32_t word) const { return scale(word >> 28); }
    MR_MEMBER float nibble_scale(uint32_t bytes, int i) const {
        return scale(field(bytes >> i / 2 * 8, i % 2 * 4, 4));
    }
};

#endif

// IQ2 and IQ3. formats.h has the same layouts in plainer form.
template <int T>
struct Span<T, T, true> : CodebookSpan<T> {
    using Base = CodebookSpan<T>;
    using Base::bytes, Base::word;
    static_assert(MR_K_SPAN_GROUPS(T) == 2);
    static constexpr int INDEX_WORDS = T == MR_IQ2_S ? 1 : 2; // of a group
    static constexpr float FACTOR = Base::SCALE_FACTOR * (IS_IQ2<T> ? 0.125f : T == MR_IQ3_XXS ? 0.25f : 1);

    MR_MEMBER Span(const uint8_t *row, uint32_t index) : Base(row, index) {}

    MR_MEMBER float scale_of(int group, int half, uint32_t scales) const {
        if (Format<T>::HALVES)
            return Base::nibble_scale(scales, 2 * group + half);
        return T == MR_IQ3_S ? Base::nibble_scale(scales, group) : Base::top_scale(scales);
    }

    MR_MEMBER void unpack(int group, Octet *w) const {
        const uint32_t low = word(2, INDEX_WORDS, INDEX_WORDS * group);
        const uint32_t high = INDEX_WORDS == 2 ? word(2, 2, 2 * group + 1) : 0;
        Words4 entries[2] = {};
        uint32_t signs = high, scales;
        if constexpr (T == MR_IQ2_XXS) {
            entries[0] = four_entries<T>(low);
            scales = signs;
        } else if constexpr (T == MR_IQ2_XS) {
            MR_UNROLL
            for (int l = 0; l < 4; l++)
                entries[0].v[l] =
                    codebook_entry<T>((l < 2 ? low : high) & 0x01ff01ff, l % 2 * 2, l % 2 * 2 + 1);
            scales = bytes(66);
        } else if constexpr (T == MR_IQ2_S) {
            entries[0] = four_entries<T>(low, bytes(66), group);
            signs = word(34, 1, group);
            scales = bytes(74);
        } else if constexpr (T == MR_IQ3_XXS) {
            entries[0] = four_entries<T>(low);
            entries[1] = four_entries<T>(high);
            signs = word(66, 1, group);
            scales = signs;
        } else {
            entries[0] = four_entries<T>(low, bytes(66), group);
            entries[1] = four_entries<T>(high, bytes(66), group, 4);
            signs = word(74, 1, group);
            scales = Base::nibbles(106);
        }
        MR_UNROLL
        for (int l = 0; l < 4; l++) {
            const int at = T == MR_IQ2_XS ? l % 2 * 16 + 9 : SEVEN_SIGNS<T> ? 7 * l : 8 * l;
            const uint32_t *own = IS_IQ2<T> ? entries[0].v + l : entries[l / 2].v + l % 2 * 2;
            w[l] = octet(signed_codes<T>(own[0], own[!IS_IQ2<T>], T == MR_IQ2_XS && l < 2 ? low : signs, at),
                         scale_of(group, l / 2, scales));
        }
    }

    static MR_MEMBER Words4 arrange(const Words4 &x) {
        constexpr uint32_t ORDER = OCTET_ORDER<T>, LOW = ORDER & 0xffff, HIGH = ORDER >> 16;
        return LOW == 0x3210 ? x
                             : Words4{{byte_perm(x.v[0], x.v[1], LOW), byte_perm(x.v[0], x.v[1], HIGH),
                                       byte_perm(x.v[2], x.v[3], LOW), byte_perm(x.v[2], x.v[3], HIGH)}};
    }
};

#endif
