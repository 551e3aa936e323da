// What the portable kernels use in place of port.h's cross-lane, dot and matrix operations: shared memory and
// plain arithmetic, which depend on no vendor's builtins or lane layout. Code that is included in this
// namespace sees these names instead of port.h's.
#ifndef MR_KERNELS_PORT_PORTABLE_H
#define MR_KERNELS_PORT_PORTABLE_H

#include "args.h"
#include "port.h"

#undef TILE_PAIRS
#undef MR_NARROW_MMA

namespace portable {

// The launch adds MR_K_EXCHANGE_BYTES in front of the kernel's own shared memory.
MR_DEVICE uint8_t *shared_memory() {
    return ::shared_memory() + MR_K_EXCHANGE_BYTES;
}

constexpr int EXCHANGE_WORDS = MR_K_EXCHANGE_BYTES / sizeof(uint32_t); // one for each thread of a block

// This warp's words.
MR_DEVICE uint32_t *exchange_words() {
    return reinterpret_cast<uint32_t *>(::shared_memory()) + (thread_id() & -WARP);
}

// Calls `read` with every lane's value.
template <class Read>
MR_DEVICE void exchange(uint32_t value, Read read) {
    exchange_words()[thread_id() % WARP] = value;
    sync_warp();
    read(static_cast<const uint32_t *>(exchange_words()));
    sync_warp();
}

MR_DEVICE uint32_t shuffle(uint32_t value, int lane) {
    exchange(value, [&](const uint32_t *words) { value = words[lane & (WARP - 1)]; });
    return value;
}
MR_DEVICE uint32_t shuffle_xor(uint32_t value, int mask) {
    return shuffle(value, thread_id() ^ mask);
}
MR_DEVICE float shuffle_xor(float value, int mask) {
    return bits_float(shuffle_xor(float_bits(value), mask));
}
MR_DEVICE uint32_t warp_ballot(bool vote) {
    uint32_t votes = 0;
    exchange(vote, [&](const uint32_t *words) {
        MR_NO_UNROLL
        for (int lane = 0; lane < WARP; lane++)
            votes |= words[lane] << lane;
    });
    return votes;
}
MR_DEVICE uint32_t warp_max(uint32_t value) {
    exchange(value, [&](const uint32_t *words) {
        MR_NO_UNROLL
        for (int lane = 0; lane < WARP; lane++)
            value = words[lane] > value ? words[lane] : value;
    });
    return value;
}

// Unrolled, LLVM would make a dot instruction of it again, and a wrong one for Q2_0.
MR_DEVICE int dp4a(uint32_t x, uint32_t y, int sum) {
    MR_NO_UNROLL
    for (int shift = 0; shift < 32; shift += 8)
        sum += (int8_t)(x >> shift) * (int8_t)(y >> shift);
    return sum;
}

constexpr bool TILE_PAIRS = false;

MR_DEVICE int lane_half() {
    return thread_id() % WARP / 16;
}
MR_DEVICE int tile_row(int i) {
    return 8 * lane_half() + i;
}
MR_DEVICE int tile_col(int) {
    return thread_id() % 16;
}

// Of row lane % 16, the 8 values from k = 8 * (lane / 16) on.
struct FragmentA {
    Words4 pairs;
};
using FragmentB = FragmentA;

MR_DEVICE FragmentA load_a(const uint16_t *from, int stride) {
    return {*reinterpret_cast<const Words4 *>(from + thread_id() % 16 * stride + 8 * lane_half())};
}
MR_DEVICE FragmentB load_b(const uint16_t *from, int stride) {
    return load_a(from, stride);
}
MR_DEVICE FragmentB load_b_transposed(const uint16_t *from, int stride) {
    const uint16_t *column = from + 8 * lane_half() * stride + thread_id() % 16;
    FragmentB b;
    MR_UNROLL
    for (int i = 0; i < 4; i++)
        b.pairs.v[i] = column[2 * i * stride] | (uint32_t)column[(2 * i + 1) * stride] << 16;
    return b;
}

MR_DEVICE Words4 rotated(const Words4 &words) {
    return {{words.v[1], words.v[2], words.v[3], words.v[0]}};
}

// Calls add(sum, word of A, word of B) for each element of the tile, over DEPTH. The fragments are rotated so
// that each word is read from word 0. The loop then needs no unrolling to stay in registers.
template <Depth DEPTH, class Add>
MR_DEVICE void mma_tile(Tile &tile, FragmentA a, FragmentB b, Add add) {
    constexpr int SECOND = EXCHANGE_WORDS / 2; // a kernel with MMA has at most so many threads
    MR_NO_UNROLL
    for (int pair = 0; pair < 4; pair++) {
        exchange_words()[SECOND + thread_id() % WARP] = b.pairs.v[0];
        exchange(a.pairs.v[0], [&](const uint32_t *words) {
            MR_NO_UNROLL
            for (int half = DEPTH & FIRST_HALF ? 0 : 16; half < (DEPTH & SECOND_HALF ? WARP : 16);
                 half += 16) {
                const uint32_t y = words[SECOND + half + tile_col(0)];
                MR_UNROLL
                for (int i = 0; i < 8; i++)
                    add(tile.v[i], words[half + tile_row(i)], y);
            }
        });
        a.pairs = rotated(a.pairs);
        b.pairs = rotated(b.pairs);
    }
}
MR_DEVICE void mma_f16(Tile &tile, const FragmentA &a, const FragmentB &b) {
    mma_tile<BOTH_HALVES>(tile, a, b, [](float &sum, uint32_t x, uint32_t y) {
        sum = fma_f32(f16_float(x >> 16), f16_float(y >> 16), fma_f32(f16_float(x), f16_float(y), sum));
    });
}

MR_DEVICE FragmentA load_a_i8(const int8_t *from, int stride) {
    return load_a(reinterpret_cast<const uint16_t *>(from), stride / 2);
}
MR_DEVICE FragmentB load_b_i8(const int8_t *from, int stride) {
    return load_a_i8(from, stride);
}
template <class Word>
MR_DEVICE FragmentB make_b_i8(Word word) {
    FragmentB b;
    MR_UNROLL
    for (int i = 0; i < 4; i++)
        b.pairs.v[i] = word(thread_id() % 16, lane_half(), i);
    return b;
}
// Floats hold every step exactly.
template <Depth DEPTH>
MR_DEVICE Tile mma_i8(const FragmentA &a, const FragmentB &b, Tile tile) {
    mma_tile<DEPTH>(tile, a, b, [](float &sum, uint32_t x, uint32_t y) {
        MR_UNROLL
        for (int shift = 0; shift < 32; shift += 8)
            sum = fma_f32((int8_t)(x >> shift), (int8_t)(y >> shift), sum);
    });
    return tile;
}

} // namespace portable

#endif
