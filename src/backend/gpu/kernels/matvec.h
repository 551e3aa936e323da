// The matrix-vector product of decode, out[t] = W x[t], for the few rows t of a pass. A block takes a few
// tiles of W, each of MR_K_TILE rows. A tile's warps share its chunks of columns and add their sums in shared
// memory. The order of a sum depends on the matrix alone, so a row's result is the same whichever rows share
// the pass.
#ifndef MR_KERNELS_MATVEC_H
#define MR_KERNELS_MATVEC_H

#include "dot.h"
#include "packed.h"

constexpr int MATVEC_THREADS = MR_K_MATVEC_WARPS * WARP;

// Adds to `sums` the dot products of a lane's two rows of a tile with N inputs, over the chunks from `first`
// on in steps of `step`. Inputs past the end of the pass must be readable.
template <int T, int N>
MR_DEVICE void dot_tile(const mr_k_matrix &matrix, int tile, int first, int step, const mr_k_activations &in,
                        float (&sums)[N][2]) {
    using C = Chunk<T>;
    const int lane = lane_id();
    const uint32_t groups = (matrix.cols + MR_K_GROUP - 1) / MR_K_GROUP, stride = step * CHUNK_GROUPS;
    uint32_t group = first * CHUNK_GROUPS + lane / 4;
    const uint8_t *chunk = matrix.data + (C::BITS ? (size_t)tile * matrix.row_bytes + first * C::BYTES : 0);
    auto add = [&](const Octet(&w)[2][4]) {
        MR_UNROLL
        for (int t = 0; t < N; t++) {
            const InputGroup x(in, t * in.stride / MR_K_GROUP + group);
            sums[t][0] = x.add<T>(w[0], sums[t][0]);
            sums[t][1] = x.add<T>(w[1], sums[t][1]);
        }
    };

    if constexpr (Block<T>::VALUES == 1) {
        constexpr int UNROLL = N == 1 && T == MR_F32 ? 1 : 2; // octets, as many as the registers hold
        auto add_octets = [&](int from) {
            MR_UNROLL
            for (int l = from; l < from + UNROLL; l++) {
                float w[2][8], x[8];
                C::load_values(chunk, lane, 0, l, w[0]);
                C::load_values(chunk, lane, 1, l, w[1]);
                MR_UNROLL
                for (int t = 0; t < N; t++) {
                    load_floats(in.values + t * in.stride + group * MR_K_GROUP + 8 * l, x);
                    MR_UNROLL
                    for (int i = 0; i < 16; i++)
                        sums[t][i % 2] = fma_f32(w[i % 2][i / 2], x[i / 2], sums[t][i % 2]);
                }
            }
        };
        MR_UNROLL
        for (int at = 0; at < C::BYTES; at += WARP * CACHE_LINE)
            if (group - lane / 4 < groups)
                prefetch(chunk + at + lane * CACHE_LINE);
        await_previous_kernel();
        MR_NO_UNROLL
        for (; group < groups; group += stride, chunk += step * C::BYTES) {
            MR_NO_UNROLL
            for (int from = 0; from < 4; from += UNROLL)
                add_octets(from);
        }
    } else if constexpr (C::BITS > 0) {
        // The next chunk arrives while this one is multiplied.
        Fetched<T> next = {};
        if (group < groups)
            next.fetch(chunk, lane);
        // With several inputs too few warps fit to saturate memory, so later chunks are prefetched into L2.
        auto prefetch_chunk = [&](int later) {
            if (N > 1 && group - lane / 4 + later * stride < groups &&
                lane * CACHE_LINE < C::BYTES + CACHE_LINE)
                prefetch(chunk + later * step * C::BYTES + imin(lane * CACHE_LINE, C::BYTES - 1));
        };
        prefetch_chunk(1);
        prefetch_chunk(2);
        await_previous_kernel();
        MR_NO_UNROLL
        for (; group < groups; group += stride) {
            const Fetched<T> now = next;
            prefetch_chunk(3);
            if (group + stride < groups)
                next.fetch(chunk += step * C::BYTES, lane);
            Octet w[2][4];
            MR_UNROLL
            for (int i = 0; i < 8; i++)
                w[i / 4][i % 4] = now.unpack_octet(i / 4, i % 4);
            add(w);
        }
    } else {
        await_previous_kernel();
        MR_NO_UNROLL
        for (; group < groups; group += stride) {
            Octet w[2][4];
            MR_UNROLL
            for (int i = 0; i < 8; i++)
                w[i / 4][i % 4] = unpack_octet<T>(
                    matrix_row(matrix, imin(tile * MR_K_TILE + lane % 4 * 2 + i / 4, matrix.rows - 1)), group,
                    i % 4);
            add(w);
        }
    }
}

MR_DEVICE mr_k_activations rows_from(const mr_k_activations &in, int first) {
    const uint32_t at = first * in.stride;
    return {in.values + at, in.codes + at, in.groups + at / MR_K_GROUP, in.stride};
}

// Where a result goes: *to = old + weight * the result.
struct Target {
    float *to;
    float old, weight;
};

// Multiplies block `block` of a matrix by at most MAX inputs, N at a time. Each result has 2^copy_bits
// targets, which find(input, row, copy) gives. `partial` is MR_K_MATVEC_SHARED bytes. ALL_PACKED promises a
// packed matrix. Each thread calls `after_loads` when it has read its weights.
template <int MAX, int N, bool ALL_PACKED, class Find, class AfterLoads>
MR_DEVICE void matvec_tiles(const mr_k_matvec_part &part, int block, mr_k_activations in, int inputs,
                            int copy_bits, float *partial, Find find, AfterLoads after_loads) {
    const mr_k_matrix &matrix = part.matrix;
    const int warps = part.warps, tiles = part.tiles, lane = lane_id();
    const int own = warp_id() * tiles / MR_K_MATVEC_WARPS, tile = block * tiles + own;

    MR_NO_UNROLL
    for (int done = 0; done < (N == MAX ? 1 : inputs); done += N) {
        float sums[N][2] = {};
        auto dot = [&](auto format) {
            dot_tile<decltype(format)::TYPE>(matrix, tile, warp_id() - own * warps, warps, in, sums);
        };
        if (tile * MR_K_TILE < (int)matrix.rows) {
            with_packed_type(matrix.type, dot);
            if constexpr (!ALL_PACKED)
                with_block_type(matrix.type, [&](auto format) {
                    if constexpr (Packing<decltype(format)::TYPE>::BITS == 0)
                        dot(format);
                });
        }
        await_previous_kernel(); // for the warps that have no tile
        const bool second = lane & 4;
        MR_UNROLL
        for (int t = 0; t < N; t++) {
            float sum = (second ? sums[t][1] : sums[t][0]) + shuffle_xor(second ? sums[t][0] : sums[t][1], 4);
            sum += shuffle_xor(sum, 8);
            sum += shuffle_xor(sum, 16);
            if (lane < MR_K_TILE)
                partial[((done + t) * MR_K_MATVEC_WARPS + warp_id()) * MR_K_TILE + lane % 4 * 2 + second] =
                    sum;
        }
        in = rows_from(in, N);
    }

    // A warp reduces the results of one input; with a single input, all warps share them. The first targets
    // are loaded before the barrier, to hide their latency.
    const int input = N == 1 ? 0 : warp_id();
    auto target_of = [&](int i) {
        const int at = i >> copy_bits, row = block * tiles * MR_K_TILE + at;
        return input < inputs && at < tiles * MR_K_TILE && row < (int)matrix.rows
                   ? find(input, row, i - (at << copy_bits))
                   : Target{};
    };
    int item = N == 1 ? thread_id() : lane;
    Target target = target_of(item);
    after_loads();
    sync_threads();

    MR_NO_UNROLL
    while (target.to) {
        const int at = item >> copy_bits;
        const float *sums_of_warps =
            partial + (input * MR_K_MATVEC_WARPS + at / MR_K_TILE * warps) * MR_K_TILE + at % MR_K_TILE;
        float sum = 0;
        MR_UNROLL
        for (int warp = 0; warp < MR_K_MATVEC_WARPS; warp++)
            sum += warp < warps ? sums_of_warps[warp * MR_K_TILE] : 0;
        *target.to = fma_f32(target.weight, matrix.scale * sum, target.old);
        target = N == 1 ? Target{} : target_of(item += WARP);
    }
}

#endif
