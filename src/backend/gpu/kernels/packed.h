// The layout of dense matrices in VRAM: the same codes and scales as in the file, repacked so that a warp's
// loads are coalesced. A tile is MR_K_TILE rows, and a chunk is MR_K_CHUNK columns of a tile.
//
// In a chunk, lane l has rows 2 (l % 4) and 2 (l % 4) + 1 of group l / 4. The lanes' words of codes come
// first, in runs of 16 bytes (the last may be 8), so that every load is whole cache lines. Then come the
// groups' scales, and last, for formats with blocks of 256, each row's scale for the block. Codes are split
// into planes of 4, 2 and 1 bits, from which a shift and a mask give four of them in order.
#ifndef MR_KERNELS_PACKED_H
#define MR_KERNELS_PACKED_H

#include "formats.h"

constexpr int CHUNK_GROUPS = MR_K_CHUNK / MR_K_GROUP;

// A streaming load, which must be from global memory, or else a plain one.
template <class T, bool STREAMING>
MR_DEVICE T load_once(const void *from) {
    return STREAMING ? load_streaming<T>(from) : load<T>(from);
}

// A word has an octet of IQ4's nibbles, in the order that suits the GPU's permute instruction: where nibble i
// lies, and the eight values.
#if defined(__HIP__)
MR_DEVICE int iq4_shift(int i) {
    return i % 4 * 8 + i / 4 * 4;
}
MR_DEVICE Words2 iq4_octet(uint32_t word) {
    return {{look_up_nibbles(MR_IQ4_VALUES, word, false), look_up_nibbles(MR_IQ4_VALUES, word, true)}};
}
#else
MR_DEVICE int iq4_shift(int i) {
    return 4 * i;
}
MR_DEVICE Words2 iq4_octet(uint32_t word) {
    const Words4 table = MR_IQ4_VALUES;
    const uint32_t first = in_register(table.v[0]), third = in_register(table.v[2]);
    const uint32_t within = word & 0x77777777, which = (word >> 1 & 0x44444444) | in_register(0x32103210);
    auto half = [&](int shift) {
        return byte_perm(byte_perm(first, table.v[1], within >> shift),
                         byte_perm(third, table.v[3], within >> shift), which >> shift);
    };
    return {{half(0), half(16)}};
}
#endif

template <int T>
struct Packing {
    static constexpr int BITS = 0, SCALE_BYTES = 0;
};
#define MR_PACKING(name, bits, scale_bytes)                                                                  \
    template <>                                                                                              \
    struct Packing<MR_##name> {                                                                              \
        static constexpr int BITS = (bits), SCALE_BYTES = (scale_bytes);                                     \
    };
MR_K_PACKED_TYPES(MR_PACKING)
#undef MR_PACKING

template <int T>
struct Chunk {
    static constexpr int BITS = Packing<T>::BITS; // also the words of a row's group
    static constexpr int LOW = BITS == 3 ? 2 : BITS == 5 || BITS == 6 ? 4 : BITS, HIGH = BITS - LOW; // planes
    static constexpr int SCALES = BITS * MR_K_CHUNK, BYTES = SCALES + Packing<T>::SCALE_BYTES;
    static constexpr bool HAS_BLOCK = Block<T>::VALUES == MR_K_CHUNK;
    static constexpr bool LOOKS_UP = T == MR_IQ4_NL || T == MR_IQ4_XS; // these have a word for each octet

    // Offsets of a lane's parts. Its second row's words follow the first's.
    static MR_MEMBER int word(int lane, int i) {
        return i / 4 * (16 * WARP) + lane * (BITS % 2 && i >= 2 * BITS - 2 ? 8 : 16) + i % 4 * 4;
    }
    static MR_MEMBER int scales(int lane) {
        return SCALES + (T == MR_IQ4_XS ? 2 * lane : T == MR_Q2_0 ? 4 * (lane / 8 * 4 + lane % 4) : 4 * lane);
    }
    static MR_MEMBER int block_scales(int lane) { return BYTES - 4 * MR_K_TILE + lane % 4 * 8; }

    struct Scales {
        uint32_t group;
        Words2 block;
    };

    template <bool STREAMING>
    static MR_MEMBER Scales load_scales(const uint8_t *chunk, int lane) {
        return {T == MR_IQ4_XS ? load_once<uint16_t, STREAMING>(chunk + scales(lane))
                               : load_once<uint32_t, STREAMING>(chunk + scales(lane)),
                HAS_BLOCK ? load_once<Words2, STREAMING>(chunk + block_scales(lane)) : Words2{}};
    }

    // Octet l of the lane's row r, whose words `words(i)` gives.
    template <class Words>
    static MR_MEMBER Octet unpack_octet(Words words, const Scales &scales, int r, int l) {
        Words2 codes;
        MR_UNROLL
        for (int i = 0; i < 2; i++) {
            const int quad = 2 * l + i;
            if constexpr (LOOKS_UP)
                codes.v[i] = iq4_octet(words(l)).v[i];
            else
                codes.v[i] = words(quad * LOW / 8) >> quad * LOW % 8 & ONES * ((1 << LOW) - 1);
            if constexpr (HIGH > 0)
                codes.v[i] |= (words(LOW + quad * HIGH / 8) >> quad * HIGH % 8 & ONES * ((1 << HIGH) - 1))
                              << LOW;
        }
        const uint32_t own = scales.group >> (T == MR_IQ4_XS ? 8 : 16) * r,
                       block = r ? scales.block.v[1] : scales.block.v[0];
        if constexpr (!HAS_BLOCK)
            return octet(codes, f16_float(own));
        else if constexpr (Format<T>::OFFSET)
            return k_octet(codes, block, {{own & 255, own >> 8 & 255}});
        else
            return octet(codes,
                         f16_float(block) * (float)(int8_t)(own >> (Format<T>::HALVES ? l / 2 * 8 : 0)));
    }

    // For the float types, whose words are simply their values.
    static MR_MEMBER void load_values(const uint8_t *chunk, int lane, int r, int l, float (&x)[8]) {
        const uint8_t *from = chunk + word(lane, r * BITS + l * BITS / 4);
        if constexpr (T == MR_F32) {
            Floats4 low = load_streaming<Floats4>(from), high = load_streaming<Floats4>(from + 16 * WARP);
            MR_UNROLL
            for (int i = 0; i < 4; i++) {
                x[i] = low.v[i];
                x[4 + i] = high.v[i];
            }
        } else {
            widen<T>(load_streaming<Words4>(from), x);
        }
    }
};

template <int N>
MR_DEVICE void copy_words(uint32_t *to, const uint32_t (&from)[N]) {
    MR_UNROLL
    for (int i = 0; i < N; i++)
        to[i] = from[i];
}

// A lane's part of a packed chunk, in registers.
template <int T>
struct Fetched {
    using C = Chunk<T>;
    uint32_t words[2 * C::BITS];
    typename C::Scales scales;

    template <bool STREAMING = true>
    MR_MEMBER void fetch(const uint8_t *chunk, int lane) {
        MR_UNROLL
        for (int i = 0; i < 2 * C::BITS; i += 4) {
            if (i + 4 <= 2 * C::BITS)
                copy_words(words + i, load_once<Words4, STREAMING>(chunk + C::word(lane, i)).v);
            else
                copy_words(words + i, load_once<Words2, STREAMING>(chunk + C::word(lane, i)).v);
        }
        scales = C::template load_scales<STREAMING>(chunk, lane);
    }

    MR_MEMBER Octet unpack_octet(int r, int l) const {
        return C::unpack_octet([&](int i) { return words[r * C::BITS + i]; }, scales, r, l);
    }
};

#define MR_CASE(name, bits, scale_bytes)                                                                     \
    case MR_##name:                                                                                          \
        body(Format<MR_##name>());                                                                           \
        break;
template <class Body>
MR_DEVICE void with_packed_type(uint32_t type, Body body) {
    switch (type) { MR_K_PACKED_TYPES(MR_CASE) }
}
#undef MR_CASE

#endif
