// The matrix-vector product of decode, out[t] = W x[t], for the few rows t of a pass. A block takes a few
// tiles of W, each of MR_K_TILE rows. A tile's warps share its chunks of columns and add their sums in shared
// memory. The order of a sum depends on the matrix alone, so a row's result is the same whichever rows share
// the pass.
#ifndef MR_KERNELS_MATVEC_H
#define MR_KERNELS_MATVEC_H

#include "dot_packed.h"

constexpr int MATVEC_THREADS = MR_K_MATVEC_WARPS * WARP;

// Adds to `sums` the dot products of a lane's two rows of a tile with N inputs, over the chunks from `first`
// on in steps of `step`. With SKIPS it leaves out the pairs of inputs from `inputs` on. Other inputs past the
// end of the pass must be readable. It calls `await` before it reads any.
template <int T, int N, bool SKIPS, class Await>
MR_DEVICE void dot_tile(const mr_k_matrix &matrix, int tile, int first, int step, const mr_k_activations &in,
                        int inputs, float (&sums)[N][2], Await await) {
    using C = Chunk<T>;
    const int lane = lane_id();
    const uint32_t groups = (matrix.cols + MR_K_GROUP - 1) / MR_K_GROUP, stride = step * CHUNK_GROUPS;
    uint32_t group = first * CHUNK_GROUPS + lane / 4;
    const uint8_t *chunk = matrix.data + (C::BITS ? (size_t)tile * matrix.row_bytes + first * C::BYTES : 0);
    auto for_each_input = [&](auto body) {
        MR_UNROLL
        for (int t = 0; t < N; t++) {
            if (SKIPS && t && t % 2 == 0 && t >= inputs)
                break;
            body(t);
        }
    };

    if constexpr (Block<T>::VALUES == 1) {
        constexpr int UNROLL =
            N > MR_K_FEW_ROWS || (N == 1 && T == MR_F32) ? 1 : 2; // octets, as many as the registers hold
        auto add_octets = [&](int from) {
            MR_UNROLL
            for (int l = from; l < from + UNROLL; l++) {
                float w[2][8], x[8];
                C::load_values(chunk, lane, 0, l, w[0]);
                C::load_values(chunk, lane, 1, l, w[1]);
                for_each_input([&](int t) {
                    load_floats(in.values + t * in.stride + group * MR_K_GROUP + 8 * l, x);
                    MR_UNROLL
                    for (int i = 0; i < 16; i++)
                        sums[t][i % 2] = fma_f32(w[i % 2][i / 2], x[i / 2], sums[t][i % 2]);
                });
            }
        };
        MR_UNROLL
        for (int at = 0; at < C::BYTES; at += WARP * CACHE_LINE)
            if (group - lane / 4 < groups)
                prefetch(chunk + at + lane * CACHE_LINE);
        await();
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
        const int line = imin(lane * CACHE_LINE, C::BYTES - 1), advance = step * C::BYTES;
        const int prefetch_end = lane * CACHE_LINE < C::BYTES + CACHE_LINE ? groups + lane / 4 : 0;
        auto prefetch_chunk = [&](int later) {
            if (N > 1 && (int)group < prefetch_end - later * (int)stride)
                prefetch(chunk + (later * advance + line));
        };
        prefetch_chunk(1);
        prefetch_chunk(2);
        const int8_t *codes = in.codes + group * MR_K_GROUP;
        await();
        MR_NO_UNROLL
        while (group < groups) {
            const SignedGroup<T> w[2] = {{next, 0}, {next, 1}};
            prefetch_chunk(3);
            const mr_k_group *header = in.groups + group;
            group += stride;
            if (group < groups)
                next.fetch(chunk += advance, lane);
            for_each_input([&](int t) {
                const InputGroup x(codes + t * (int)in.stride, header + t * (int)(in.stride / MR_K_GROUP));
                sums[t][0] = w[0].add(x, sums[t][0]);
                sums[t][1] = w[1].add(x, sums[t][1]);
            });
            codes += stride * MR_K_GROUP;
        }
        MR_UNROLL
        for (int i = 0; i < 2 * N; i++)
            sums[i / 2][i % 2] *= 1.0f / (1 << SignedGroup<T>::UP);
    } else {
        await();
        MR_NO_UNROLL
        for (; group < groups; group += stride) {
            Octet w[2][4];
            MR_UNROLL
            for (int i = 0; i < 8; i++)
                w[i / 4][i % 4] = unpack_octet<T>(
                    matrix_row(matrix, imin(tile * MR_K_TILE + lane % 4 * 2 + i / 4, matrix.rows - 1)), group,
                    i % 4);
            for_each_input([&](int t) {
                const InputGroup x(in, t * in.stride / MR_K_GROUP + group);
                sums[t][0] = x.add<T>(w[0], sums[t][0]);
                sums[t][1] = x.add<T>(w[1], sums[t][1]);
            });
        }
    }
}

MR_DEVICE mr_k_activations rows_from(const mr_k_activations &in, int first) {
    const uint32_t at = first * in.stride;
    return {in.values + at, in.codes + at, in.groups + at / MR_K_GROUP, in.stride};
}

// The whole block copies the int8 form of some inputs to `to`, in shared memory.
MR_DEVICE void stage_inputs(const mr_k_activations &to, const mr_k_activations &from, int inputs) {
    constexpr uint32_t SWEEP = MATVEC_THREADS * sizeof(Words4), RATIO = MR_K_GROUP / sizeof(mr_k_group);
    const uint32_t bytes = inputs * from.stride;
    MR_NO_UNROLL
    for (uint32_t at = thread_id() * sizeof(Words4); at < bytes; at += SWEEP)
        copy_batch<2>([&](int headers, auto copy) {
            if (!headers)
                copy(to.codes + at, from.codes + at);
            else if (at < bytes / RATIO)
                copy(to.groups + at / sizeof(mr_k_group), from.groups + at / sizeof(mr_k_group));
        });
    copy_commit();
    copy_wait<0>();
    sync_threads();
}

// Where a result goes: *to = old + weight * the result.
struct Target {
    float *to;
    float old, weight;
};

// Multiplies block `block` of a matrix by at most MAX inputs, N at a time. Each result has 2^copy_bits
// targets, which find(input, row, copy) gives. `partial` is MR_K_MATVEC_SHARED bytes, and if N is more than a
// few, N inputs in int8 follow it. ALL_PACKED promises a packed matrix. Each thread calls `after_loads` when
// it has read its weights.
template <int MAX, int N, bool ALL_PACKED, class Find, class AfterLoads>
MR_DEVICE void matvec_tiles(const mr_k_matvec_part &part, int block, mr_k_activations in, int inputs,
                            int copy_bits, float *partial, Find find, AfterLoads after_loads) {
    const mr_k_matrix &matrix = part.matrix;
    const int warps = part.warps, tiles = part.tiles, lane = lane_id();
    const int own = warp_id() * tiles / MR_K_MATVEC_WARPS, tile = block * tiles + own;

    // L1 cannot keep more than a few inputs beside the weights that stream through it.
    constexpr bool STAGES = N > MR_K_FEW_ROWS;
    int8_t *codes = reinterpret_cast<int8_t *>(partial) + MR_K_MATVEC_SHARED;
    const mr_k_activations staged = {in.values, codes, reinterpret_cast<mr_k_group *>(codes + N * in.stride),
                                     in.stride};
    auto await = [&](bool floats) {
        await_previous_kernel();
        if (STAGES && !floats)
            stage_inputs(staged, in, inputs);
    };

    MR_NO_UNROLL
    for (int done = 0; done < (N == MAX ? 1 : inputs); done += N) {
        float sums[N][2] = {};
        auto dot = [&](auto format) {
            dot_tile<decltype(format)::TYPE, N, (MAX > MR_K_FEW_ROWS)>(
                matrix, tile, warp_id() - own * warps, warps, STAGES ? staged : in, inputs - done, sums,
                [&] { await(format.VALUES == 1); });
        };
        if (tile * MR_K_TILE < (int)matrix.rows) {
            with_packed_type(matrix.type, dot);
            if constexpr (!ALL_PACKED)
                with_block_type(matrix.type, [&](auto format) {
                    if constexpr (Packing<decltype(format)::TYPE>::BITS == 0)
                        dot(format);
                });
        } else {
            await(is_float(matrix.type));
        }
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
