// The MMA operations of port_hip.h: WMMA on gfx11 and gfx12, and dot products across lanes on gfx10.
#ifndef MR_KERNELS_MMA_HIP_H
#define MR_KERNELS_MMA_HIP_H

// Element i of a tile is in column lane % 16. Of row lane % 16 of B, a lane holds:
//
//   gfx10, gfx11  all 16 k, so both rows of lanes hold the same
//   gfx12         8 k, from 8 * (lane / 16) on
//
// A is laid out as B is, except on gfx10, which has no matrix instructions.
template <int COUNT>
struct Halves {
    typedef short Bits __attribute__((ext_vector_type(COUNT), aligned(16), may_alias));
    typedef _Float16 Floats __attribute__((ext_vector_type(COUNT)));
    typedef uint32_t Pairs __attribute__((ext_vector_type(COUNT / 2)));
    Bits v;
};

MR_DEVICE int lane_row() {
    return thread_id() % WARP / 16;
}
MR_DEVICE int tile_col(int) {
    return thread_id() % 16;
}
[[maybe_unused]] constexpr bool TILE_PAIRS = false;

#ifdef __GFX12__
constexpr int LANE_DEPTH = 8;
MR_DEVICE int tile_row(int i) {
    return 8 * lane_row() + i;
}
#else
constexpr int LANE_DEPTH = 16;
MR_DEVICE int tile_row(int i) {
    return 2 * i + lane_row();
}
#endif

using FragmentB = Halves<LANE_DEPTH>;

MR_DEVICE int first_k() {
    return LANE_DEPTH * lane_row() % 16;
}
MR_DEVICE FragmentB load_b(const uint16_t *from, int stride) {
    return {*reinterpret_cast<const FragmentB::Bits *>(from + thread_id() % 16 * stride + first_k())};
}
MR_DEVICE FragmentB load_b_transposed(const uint16_t *from, int stride) {
    FragmentB b;
    MR_UNROLL
    for (int k = 0; k < LANE_DEPTH; k++)
        b.v[k] = static_cast<short>(from[(first_k() + k) * stride + thread_id() % 16]);
    return b;
}

// Of 32 int8 values, a lane has the same k in each half.
struct Codes {
    typedef int Half __attribute__((ext_vector_type(LANE_DEPTH / 4), may_alias));
    Half halves[2];
};
MR_DEVICE FragmentB load_b_i8(const int8_t *from, int stride) {
    const auto *row = reinterpret_cast<const Codes::Half *>(from + thread_id() % 16 * stride + first_k());
    return __builtin_bit_cast(FragmentB, Codes{{row[0], row[16 / LANE_DEPTH]}});
}

template <class Word>
MR_DEVICE FragmentB make_b_i8(Word word) {
    Codes codes;
    MR_UNROLL
    for (int i = 0; i < LANE_DEPTH / 4; i++) {
        codes.halves[0][i] = word(thread_id() % 16, 0, first_k() / 4 + i);
        codes.halves[1][i] = word(thread_id() % 16, 1, first_k() / 4 + i);
    }
    return __builtin_bit_cast(FragmentB, codes);
}

#ifdef __GFX10__

// A row of lanes holds the 8 rows of A that its tile needs: lanes i and 8 + i have the two halves of the one
// for element i.
using FragmentA = Halves<8>;

MR_DEVICE FragmentA load_a(const uint16_t *from, int stride) {
    const uint16_t *row = from + tile_row(thread_id() % 8) * stride;
    return {*reinterpret_cast<const FragmentA::Bits *>(row + (thread_id() & 8))};
}

// Adds to each element i two products, of `b` and the `a` of lane FIRST + i in this row of lanes.
template <int FIRST, int I = 0>
MR_DEVICE void dot_pairs(Tile &tile, uint32_t a, uint32_t b) {
    add_f16_products(FIRST + I, tile.v[I], a, b);
    if constexpr (I < 7)
        dot_pairs<FIRST, I + 1>(tile, a, b);
}

MR_DEVICE void mma_f16(Tile &tile, const FragmentA &a, const FragmentB &b) {
    const auto left = __builtin_bit_cast(FragmentA::Pairs, a.v);
    const auto right = __builtin_bit_cast(FragmentB::Pairs, b.v);
    MR_UNROLL
    for (int pair = 0; pair < 4; pair++) {
        dot_pairs<0>(tile, left[pair], right[pair]);
        dot_pairs<8>(tile, left[pair], right[4 + pair]);
    }
}

MR_DEVICE FragmentA load_a_i8(const int8_t *from, int stride) {
    return load_a(reinterpret_cast<const uint16_t *>(from), stride / 2);
}

template <int FIRST, int I = 0>
MR_DEVICE void dot_quads(Tile &tile, uint32_t a, uint32_t b) {
    uint32_t sum = __builtin_bit_cast(uint32_t, tile.v[I]);
    add_int8_products(FIRST + I, sum, a, b);
    tile.v[I] = __builtin_bit_cast(float, sum);
    if constexpr (I < 7)
        dot_quads<FIRST, I + 1>(tile, a, b);
}

template <Depth DEPTH>
MR_DEVICE Tile mma_i8(const FragmentA &a, const FragmentB &b, Tile tile) {
    const auto left = __builtin_bit_cast(FragmentA::Pairs, a.v);
    const auto right = __builtin_bit_cast(FragmentB::Pairs, b.v);
    MR_UNROLL
    for (int quad = 0; quad < 4; quad++) {
        if (DEPTH & FIRST_HALF)
            dot_quads<0>(tile, left[quad], right[quad]);
        if (DEPTH & SECOND_HALF)
            dot_quads<8>(tile, left[quad], right[4 + quad]);
    }
    return tile;
}

#else

#ifdef __GFX12__
#define MR_WMMA(sum, type) __builtin_amdgcn_wmma_##sum##_16x16x16_##type##_w32_gfx12
#else
#define MR_WMMA(sum, type) __builtin_amdgcn_wmma_##sum##_16x16x16_##type##_w32
#endif

using FragmentA = FragmentB;
using TileVector = float __attribute__((ext_vector_type(8)));

MR_DEVICE FragmentA load_a(const uint16_t *from, int stride) {
    return load_b(from, stride);
}

MR_DEVICE void mma_f16(Tile &tile, const FragmentA &a, const FragmentB &b) {
    tile = __builtin_bit_cast(Tile, MR_WMMA(f32, f16)(__builtin_bit_cast(FragmentA::Floats, a.v),
                                                      __builtin_bit_cast(FragmentB::Floats, b.v),
                                                      __builtin_bit_cast(TileVector, tile)));
}

MR_DEVICE FragmentA load_a_i8(const int8_t *from, int stride) {
    return load_b_i8(from, stride);
}

template <Depth DEPTH>
MR_DEVICE Tile mma_i8(const FragmentA &a, const FragmentB &b, Tile tile) {
    using Sums = int __attribute__((ext_vector_type(8)));
    const Codes left = __builtin_bit_cast(Codes, a), right = __builtin_bit_cast(Codes, b);
    Sums sums = __builtin_bit_cast(Sums, tile);
    MR_UNROLL
    for (int half = 0; half < 2; half++)
        if (DEPTH >> half & 1)
            sums = MR_WMMA(i32, iu8)(true, left.halves[half], true, right.halves[half], sums, false);
    return __builtin_bit_cast(Tile, sums);
}

#endif

#endif
