// A warp multiplies a few rows of a matrix by the rows of a decode pass.
//
// Quantised rows are copied to shared memory first, all at once and in whole cache lines. That keeps memory
// busy whatever the format's alignment, and works as well across PCIe. A result is summed in an order that
// depends on the matrix alone, so it is the same whichever rows share the pass.
#ifndef MR_KERNELS_DOT_H
#define MR_KERNELS_DOT_H

#include "formats.h"

constexpr int DOT_THREADS = MR_K_DOT_WARPS * WARP;
constexpr int DOT_INPUTS = 4;                        // at a time
constexpr uint64_t FIRST_ROWS = 0x0706050403020100u; // as a list of bytes

MR_DEVICE int byte_of(uint64_t list, int i) {
    return (int)(list >> 8 * i & 255);
}

template <int T>
MR_DEVICE void dot_blocks(const uint8_t *const (&rows)[2], int cols, int lanes, const mr_k_vectors &in,
                          const int (&starts)[DOT_INPUTS], int count, float (&sums)[DOT_INPUTS][2]) {
    using F = Format<T>;
    MR_ROLLED
    for (int group = lane_id() & (lanes - 1); group < cols / MR_K_GROUP; group += lanes) {
        Octet w[2][4];
        MR_UNROLL
        for (int i = 0; i < 8; i++)
            w[i / 4][i % 4] = decode<T>(rows[i / 4], group, i % 4);
        MR_UNROLL
        for (int t = 0; t < DOT_INPUTS; t++) {
            if (t > 0 && t >= count)
                break;
            uint32_t at = (uint32_t)starts[t] / MR_K_GROUP + group;
            const Words4 *codes = reinterpret_cast<const Words4 *>(in.codes) + 2 * at;
            Words4 x[2] = {codes[0], codes[1]};
            Words2 about = load<Words2>(in.groups + at);
            int totals[2] = {(int16_t)about.v[1], (int)about.v[1] >> 16};
            MR_UNROLL
            for (int r = 0; r < 2; r++) {
                constexpr int PARTS = F::HALVES ? 2 : 1;
                float value = 0;
                MR_UNROLL
                for (int part = 0; part < PARTS; part++) {
                    int total = F::HALVES ? totals[part] : totals[0] + totals[1];
                    int dot = -F::BIAS * total;
                    MR_UNROLL
                    for (int l = 2 * part; l < 2 * part + 4 / PARTS; l++) {
                        dot = dot4(w[r][l].low, x[l / 2].v[l % 2 * 2], dot);
                        dot = dot4(w[r][l].high, x[l / 2].v[l % 2 * 2 + 1], dot);
                    }
                    const Octet &scales = w[r][2 * part];
                    value = part ? fused(scales.scale, (float)dot, value) : scales.scale * (float)dot;
                    if (F::OFFSET)
                        value = fused(-scales.offset, (float)total, value);
                }
                sums[t][r] = fused(value, bits_float(about.v[0]), sums[t][r]);
            }
        }
    }
}

template <int T>
MR_DEVICE void dot_floats(const uint8_t *const (&rows)[2], int cols, int lanes, const mr_k_vectors &in,
                          const int (&starts)[DOT_INPUTS], int count, float (&sums)[DOT_INPUTS][2]) {
    auto add = [&](const float(&w)[2][8], int first) {
        MR_UNROLL
        for (int t = 0; t < DOT_INPUTS; t++) {
            if (t > 0 && t >= count)
                break;
            float x[8];
            load_floats(in.values + starts[t] + first, x);
            MR_UNROLL
            for (int i = 0; i < 16; i++)
                sums[t][i % 2] = fused(w[i % 2][i / 2], x[i / 2], sums[t][i % 2]);
        }
    };
    MR_ROLLED
    for (int first = 8 * (lane_id() & (lanes - 1)); first < cols; first += 8 * lanes) {
        float w[2][8];
        if (cols % 8 == 0) {
            whole_octet<T>(rows[0], first, w[0]);
            whole_octet<T>(rows[1], first, w[1]);
        } else {
            float_octet<T>(rows[0], first, cols, w[0]);
            float_octet<T>(rows[1], first, cols, w[1]);
        }
        add(w, first);
    }
}

// The rows of a matrix that fall to one warp.
struct WarpRows {
    const mr_k_product &product;
    const uint8_t *global, *shared;
    int first, count;

    // Starts fetching. `data` is the matrix, and `block` counts the blocks that cover it.
    MR_MEMBER WarpRows(const mr_k_product &product, const uint8_t *data, int block) : product(product) {
        int most = 2 * WARP >> count_bits(product.lanes - 1);
        first = (block * MR_K_DOT_WARPS + warp_id()) * most;
        count = least(most, (int)product.matrix.rows - first);
        global = data + (size_t)(count > 0 ? first : 0) * product.matrix.row_bytes;
        int bytes = count * (int)product.matrix.row_bytes;
        int skew = (int)(reinterpret_cast<uintptr_t>(global) % 16);
        uint8_t *stage = shared_memory() + warp_id() * product.staged;
        shared = stage + skew;
        if (product.staged) {
            for (int at = 16 * lane_id(); at < skew + bytes; at += 16 * WARP)
                copy_async(stage + at, global - skew + at);
            copy_commit();
        } else {
            draw_in(global, bytes, lane_id(), WARP);
        }
    }

    // Multiplies by the `inputs` rows of `in` that `list` names. Four lanes call emit(i, row, sum, lane) for
    // each input i and matrix row, with `lane` from 0 to 3.
    template <class Emit>
    MR_MEMBER void multiply(const mr_k_vectors &in, uint64_t list, int inputs, Emit emit) const {
        if (count <= 0)
            return;
        const int lanes = product.lanes, cols = product.matrix.cols;
        const int shift = count_bits(lanes - 1), lane = lane_id() & (lanes - 1);
        const int own[2] = {lane_id() >> shift, (lane_id() + WARP) >> shift};
        const uint32_t offsets[2] = {least(own[0], count - 1) * product.matrix.row_bytes,
                                     least(own[1], count - 1) * product.matrix.row_bytes};
        copy_wait<0>();
        sync_warp();
        MR_ROLLED
        for (int done = 0; done < inputs; done += DOT_INPUTS) {
            int starts[DOT_INPUTS];
            float sums[DOT_INPUTS][2] = {};
            MR_UNROLL
            for (int t = 0; t < DOT_INPUTS; t++)
                starts[t] = byte_of(list, done + t) * in.stride;
            with_block_type(product.matrix.type, [&](auto format) {
                dot_blocks<decltype(format)::TYPE>({shared + offsets[0], shared + offsets[1]}, cols, lanes,
                                                   in, starts, inputs - done, sums);
            });
            with_float_type(product.matrix.type, [&](auto format) {
                dot_floats<decltype(format)::TYPE>({global + offsets[0], global + offsets[1]}, cols, lanes,
                                                   in, starts, inputs - done, sums);
            });
            MR_UNROLL
            for (int t = 0; t < DOT_INPUTS; t++) {
                if (done + t >= inputs)
                    break;
                MR_UNROLL
                for (int mask = WARP / 2; mask; mask /= 2) {
                    if (mask >= lanes)
                        continue;
                    sums[t][0] += shuffle_xor(sums[t][0], mask);
                    sums[t][1] += shuffle_xor(sums[t][1], mask);
                }
                MR_UNROLL
                for (int r = 0; r < 2; r++)
                    if (lane < 4 && own[r] < count)
                        emit(done + t, first + own[r], sums[t][r], lane);
            }
        }
    }
};

// Has the inputs in this multiprocessor's cache by the time the weights land.
MR_DEVICE void warm_inputs(const mr_k_product &product, const mr_k_vectors &in, uint64_t list, int inputs) {
    constexpr int LINE = 128;
    const int cols = product.matrix.cols, group_values = LINE / sizeof(mr_k_group) * MR_K_GROUP;
    MR_ROLLED
    for (int t = 0; t < inputs; t++) {
        int start = byte_of(list, t) * in.stride, i = thread_id();
        if (!product.staged && i * (LINE / 4) < cols)
            prefetch_near(in.values + start + i * (LINE / 4));
        if (product.staged && i * LINE < cols)
            prefetch_near(in.codes + start + i * LINE);
        if (product.staged && i * group_values < cols)
            prefetch_near(in.groups + (start + i * group_values) / MR_K_GROUP);
    }
}

#endif
