// Repacks a dense matrix from the file's layout into that of packed.h or hc_weights.h, once, while the
// model loads.
#include "hc_weights.h"
#include "packed.h"

// The nibbles that stand for four of IQ4's values, in their places from nibble `first` on.
MR_DEVICE uint32_t iq4_nibbles(uint32_t values, int first) {
    uint32_t nibbles = 0;
    MR_NO_UNROLL
    for (uint32_t nibble = 1; nibble < 16; nibble++) {
        uint32_t differs = values ^ iq4_values(nibble * 0x1111);
        MR_UNROLL
        for (int i = 0; i < 4; i++)
            nibbles |= field(differs, 8 * i, 8) ? 0 : nibble << iq4_shift(first + i);
    }
    return nibbles;
}

template <int T>
MR_DEVICE void pack_codes(const uint8_t *row, int group, uint32_t (&words)[Chunk<T>::BITS]) {
    constexpr int LOW = Chunk<T>::LOW, HIGH = Chunk<T>::HIGH;
    MR_UNROLL
    for (int quad = 0; quad < 8; quad++) {
        Octet eight = unpack_octet<T>(row, group, quad / 2);
        uint32_t codes = quad % 2 ? eight.high : eight.low;
        if constexpr (Chunk<T>::LOOKS_UP)
            words[quad / 2] |= iq4_nibbles(codes, quad % 2 * 4);
        else
            words[quad * LOW / 8] |= (codes & ONES * ((1 << LOW) - 1)) << quad * LOW % 8;
        if constexpr (HIGH > 0)
            words[LOW + quad * HIGH / 8] |= (codes >> LOW & ONES * ((1 << HIGH) - 1)) << quad * HIGH % 8;
    }
}

// The group's scales, then the block's.
template <int T>
MR_DEVICE Words2 pack_scales(const uint8_t *row, int group) {
    constexpr int GROUPS = Block<T>::VALUES / MR_K_GROUP;
    const uint8_t *b = row + group / GROUPS * Block<T>::BYTES;
    const int s = group % GROUPS;
    if constexpr (T == MR_IQ4_XS)
        return {{iq4_scale(b, s) & 255u, u16(b)}};
    else if constexpr (T == MR_Q3_K)
        return {{(q3_scale(b, s, 0) & 255u) | (q3_scale(b, s, 1) & 255u) << 8, u16(b + 108)}};
    else if constexpr (T == MR_Q6_K)
        return {{u16(b + 192 + 2 * s), u16(b + 208)}};
    else if constexpr (Format<T>::OFFSET)
        return {{k_scales(b, s).v[0] | k_scales(b, s).v[1] << 8, load<uint32_t>(b)}};
    else
        return {{u16(b), 0}};
}

template <int T>
MR_DEVICE void pack_row(const mr_k_matrix &matrix, int index, int group, int r, uint8_t *chunk) {
    using C = Chunk<T>;
    const int lane = lane_id(), first = group * MR_K_GROUP;
    const uint8_t *row = matrix_row(matrix, index);
    if constexpr (Block<T>::VALUES == 1) {
        constexpr int HALVES = Block<T>::BYTES / 2;
        MR_NO_UNROLL
        for (int i = 0; i < imin(MR_K_GROUP, matrix.cols - first) * HALVES; i++)
            store(chunk + C::word(lane, r * C::BITS + i / 2) + i % 2 * 2,
                  load<uint16_t>(row + 2 * (first * HALVES + i)));
    } else {
        uint32_t words[C::BITS] = {};
        pack_codes<T>(row, group, words);
        MR_UNROLL
        for (int i = 0; i < C::BITS; i++)
            store(chunk + C::word(lane, r * C::BITS + i), words[i]);
        Words2 scales = pack_scales<T>(row, group);
        if (T == MR_IQ4_XS)
            chunk[C::scales(lane) + r] = (uint8_t)scales.v[0];
        else
            store(chunk + C::scales(lane) + 2 * r, (uint16_t)scales.v[0]);
        if (C::HAS_BLOCK && lane < 4)
            store(chunk + C::block_scales(lane) + 4 * r, scales.v[1]);
    }
}

// Block x takes tile x, and a warp every eighth chunk of it. What lies past the matrix keeps the zeros that
// it had.
MR_KERNEL(pack, MR_K_BLOCK_THREADS, 2, mr_k_pack) {
    with_packed_type(a.from.type, [&](auto format) {
        constexpr int T = decltype(format)::TYPE, WARPS = MR_K_BLOCK_THREADS / WARP;
        MR_NO_UNROLL
        for (int i = 0;; i++) {
            const int chunk = i / 2 * WARPS + warp_id(), group = chunk * CHUNK_GROUPS + lane_id() / 4;
            const int row = block_x() * MR_K_TILE + lane_id() % 4 * 2 + i % 2;
            if (group * MR_K_GROUP >= (int)a.from.cols)
                break;
            if (row < (int)a.from.rows)
                pack_row<T>(a.from, row, group, i % 2,
                            a.to + (size_t)block_x() * a.tile_bytes + chunk * Chunk<T>::BYTES);
        }
    });
}

// Quantises a hyper-connection's matrix. A thread takes a group of `to`, and reads it twice: for its scale,
// then for its codes. Q8_0 from ggml's quantiser keeps its codes.
MR_KERNEL(pack_hc, MR_K_BLOCK_THREADS, 2, mr_k_pack_hc) {
    const int groups = a.to.cols / MR_K_GROUP, item = block_x() * MR_K_BLOCK_THREADS + thread_id();
    const int row = item / groups, column = item % groups * MR_K_GROUP, hidden_size = a.hidden_size;
    if (row >= (int)a.to.rows)
        return;
    const bool up = a.to.layout == MR_K_HC_UP;
    const int stream = up ? hc_up_stream(row) : column / padded(hidden_size);
    const int first = up ? column : column - stream * (padded(hidden_size) - hidden_size);
    const int end = !up ? (stream + 1) * hidden_size : hc_up_row(row) < hidden_size ? (int)a.from.cols : 0;
    const uint8_t *source = matrix_row(a.from, up ? stream * hidden_size + hc_up_row(row) : row);
    uint8_t *to = const_cast<uint8_t *>(a.to.data);

    uint32_t amax = 0; // compared as bits, so that a NaN wins and shows in the result
    MR_NO_UNROLL
    for (int step = 0; step < 8; step++) {
        float x[8];
        any_octet(a.from.type, source, first + step % 4 * 8, end, x);
        const uint32_t scale =
            imin((float_bits(absolute(bits_float(amax) * (1.0f / 127))) + 0x4000) >> 15, 0xffff);
        const float inverse = hc_scale(scale) > 1e-36f ? reciprocal(hc_scale(scale)) : 0;
        Words2 codes = {};
        MR_UNROLL
        for (int i = 0; i < 8; i++) {
            x[i] *= a.from.scale;
            const uint32_t size = float_bits(absolute(x[i]));
            amax = size > amax ? size : amax;
            codes.v[i / 4] |= (((uint32_t)round_to_int(x[i] * inverse) + 128) & 255) << i % 4 * 8;
        }
        if (step >= 4) {
            const HcOctet at = hc_octet(a.to, row, column + step % 4 * 8);
            store(to + at.codes, codes);
            store(to + at.scale, (uint16_t)scale);
        }
    }
}
