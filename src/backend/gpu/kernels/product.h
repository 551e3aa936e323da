// A block multiplies a few tiles of a dense matrix by the rows of a decode pass. A result is summed in an
// order that depends on the matrix alone, so it is the same whichever rows share the pass.
#ifndef MR_KERNELS_PRODUCT_H
#define MR_KERNELS_PRODUCT_H

#include "dot.h"
#include "packed.h"

constexpr int PROJECT_THREADS = MR_K_PROJECT_WARPS * WARP;

template <int N>
MR_DEVICE void copy_words(uint32_t *to, const uint32_t (&from)[N]) {
    MR_UNROLL
    for (int i = 0; i < N; i++)
        to[i] = from[i];
}

// A lane's two rows of a tile, for the chunks from `first` on in steps of `step`, by `count` inputs of at
// most N.
template <int T, int N>
MR_DEVICE void dot_tile(const mr_k_matrix &matrix, int tile, int first, int step, const mr_k_vectors &in,
                        int count, float (&sums)[N][2]) {
    using C = Chunk<T>;
    const int lane = lane_id();
    const uint32_t groups = (matrix.cols + MR_K_GROUP - 1) / MR_K_GROUP, in_groups = in.stride / MR_K_GROUP;
    const uint8_t *chunk = matrix_row(matrix, C::BITS ? tile : 0) + first * C::BYTES;
    MR_ROLLED
    for (uint32_t group = first * CHUNK_GROUPS + lane / 4; group < groups;
         group += step * CHUNK_GROUPS, chunk += step * C::BYTES) {
        if constexpr (Block<T>::VALUES == 1) {
            MR_UNROLL
            for (int l = 0; l < 4; l++) {
                float w[2][8];
                C::load_values(chunk, lane, 0, l, w[0]);
                C::load_values(chunk, lane, 1, l, w[1]);
                MR_UNROLL
                for (int t = 0; t < N; t++) {
                    float x[8];
                    load_floats(in.values + least(t, count - 1) * in.stride + group * MR_K_GROUP + 8 * l, x);
                    MR_UNROLL
                    for (int i = 0; i < 16; i++)
                        sums[t][i % 2] = fused(w[i % 2][i / 2], x[i / 2], sums[t][i % 2]);
                }
            }
        } else {
            Octet w[2][4];
            if constexpr (C::BITS > 0) {
                uint32_t words[2 * C::BITS];
                MR_UNROLL
                for (int i = 0; i < 2 * C::BITS; i += 4) {
                    if (i + 4 <= 2 * C::BITS)
                        copy_words(words + i, load<Words4>(chunk + C::word(lane, i)).v);
                    else
                        copy_words(words + i, load<Words2>(chunk + C::word(lane, i)).v);
                }
                const auto scales = C::load_scales(chunk, lane);
                MR_UNROLL
                for (int i = 0; i < 8; i++)
                    w[i / 4][i % 4] =
                        C::decode([&](int j) { return words[i / 4 * C::BITS + j]; }, scales, i / 4, i % 4);
            } else {
                MR_UNROLL
                for (int i = 0; i < 8; i++)
                    w[i / 4][i % 4] = decode<T>(
                        matrix_row(matrix, least(tile * MR_K_TILE + lane % 4 * 2 + i / 4, matrix.rows - 1)),
                        group, i % 4);
            }
            MR_UNROLL
            for (int t = 0; t < N; t++) {
                const InputGroup x(in, (t ? least(t, count - 1) * in_groups : 0) + group);
                sums[t][0] = x.add<T>(w[0], sums[t][0]);
                sums[t][1] = x.add<T>(w[1], sums[t][1]);
            }
        }
    }
}

// Takes N inputs at a time, and then calls emit(input, row, copy, sum) 2^copy_bits times for each result,
// from as many threads. `partial` is MR_K_PROJECT_SHARED bytes. ALL_PACKED says that the matrix is.
template <int N, bool ALL_PACKED, class Emit>
MR_DEVICE void multiply_tiles(const mr_k_product &product, int block, mr_k_vectors in, int inputs,
                              int copy_bits, float *partial, Emit emit) {
    const mr_k_matrix &matrix = product.matrix;
    const int warps = product.warps, tiles = product.tiles, lane = lane_id();
    const int own = warp_id() * tiles / MR_K_PROJECT_WARPS, tile = block * tiles + own;
    MR_ROLLED
    for (int done = 0; done < (N == 1 ? 1 : inputs); done += N) {
        float sums[N][2] = {};
        auto dot = [&](auto format) {
            dot_tile<decltype(format)::TYPE>(matrix, tile, warp_id() - own * warps, warps, in, inputs - done,
                                             sums);
        };
        if (tile * MR_K_TILE < (int)matrix.rows) {
            with_packed_type(matrix.type, dot);
            if constexpr (!ALL_PACKED)
                with_block_type(matrix.type, [&](auto format) {
                    if constexpr (Packing<decltype(format)::TYPE>::BITS == 0)
                        dot(format);
                });
        }
        const bool second = lane & 4;
        MR_UNROLL
        for (int t = 0; t < N; t++) {
            float sum = (second ? sums[t][1] : sums[t][0]) + shuffle_xor(second ? sums[t][0] : sums[t][1], 4);
            sum += shuffle_xor(sum, 8);
            sum += shuffle_xor(sum, 16);
            if (lane < MR_K_TILE)
                partial[((done + t) * MR_K_PROJECT_WARPS + warp_id()) * MR_K_TILE + lane % 4 * 2 + second] =
                    sum;
        }
        in.values += N * in.stride;
        in.codes += N * in.stride;
        in.groups += N * in.stride / MR_K_GROUP;
    }
    sync_block();

    // A warp takes an input, or all of them a single one.
    const int first = N == 1 ? thread_id() : lane, step = N == 1 ? PROJECT_THREADS : WARP,
              input = N == 1 ? 0 : warp_id();
    MR_ROLLED
    for (int i = first; input < inputs && i < tiles * MR_K_TILE << copy_bits; i += step) {
        const int at = i >> copy_bits, row = block * tiles * MR_K_TILE + at;
        const float *parts =
            partial + (input * MR_K_PROJECT_WARPS + at / MR_K_TILE * warps) * MR_K_TILE + at % MR_K_TILE;
        float sum = 0;
        MR_UNROLL
        for (int part = 0; part < MR_K_PROJECT_WARPS; part++)
            sum += part < warps ? parts[part * MR_K_TILE] : 0;
        if (row < (int)matrix.rows)
            emit(input, row, i - (at << copy_bits), sum);
    }
}

#endif
