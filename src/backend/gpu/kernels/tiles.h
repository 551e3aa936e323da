// What becomes of the result of an MMA: it is stored, or serves as an operand of the next.
#ifndef MR_KERNELS_TILES_H
#define MR_KERNELS_TILES_H

#include "common.h"

// Stores element i of a tile at `to`. Call it for every i: where tiles hold pairs, the even ones store both.
MR_DEVICE void store_element(float *to, const Tile &tile, int i) {
    if (!TILE_PAIRS)
        *to = tile.v[i];
    else if (i % 2 == 0)
        store(to, Floats2{{tile.v[i], tile.v[i + 1]}});
}

constexpr int SCRATCH_STRIDE = 24;
using TileScratch = uint16_t[16][SCRATCH_STRIDE]; // a warp's own shared memory

// Where a port has no tile_to_a, the tile passes through shared memory.
template <class Fragment>
MR_DEVICE void tile_to_a(Fragment &a, const Tile &tile, uint16_t *scratch) {
    MR_UNROLL
    for (int i = 0; i < 8; i++)
        scratch[tile_row(i) * SCRATCH_STRIDE + tile_col(i)] = (uint16_t)pack_f16(tile.v[i], 0);
    sync_warp();
    a = load_a(scratch, SCRATCH_STRIDE);
    sync_warp();
}

// The tile in f16, with its columns as k.
MR_DEVICE FragmentA as_operand(const Tile &tile, TileScratch &scratch) {
    FragmentA a;
    tile_to_a(a, tile, scratch[0]);
    return a;
}

#endif
