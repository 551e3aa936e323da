// Hyper-connections in decode: hc_pre, which mixes the four residual streams R into a sublayer's input.
//
//   n = rmsnorm(R[c]), for each stream c      R and n are [rows][4][hidden]
//   g = sigmoid(up silu(down n / 4))          down is [rank][4 * hidden], up is [4 * hidden][rank]
//   u = mean over c of g[c] * n[c]            [rows][hidden]: the sublayer's input
//   w = 2 sigmoid(inject n / 4)               [rows][4]: the weights of hc_post, R[c] += w[c] y
//
// hc_down computes down n and inject n, and hc_up the rest. A stream's RMS factors out of its share of those
// sums, so hc_down takes each stream alone and needs no normalisation pass before it. In decode, hc_post is
// fused into the kernel that produces y: see matvec.cu and moe_combine.cu. The weights are 8-bit
// (hc_weights.h). down takes f32 activations, and up 16-bit integers.
#include "hc_weights.h"

constexpr int DOWN_WARPS = MR_K_HC_DOWN_THREADS / WARP, DOWN_ROWS = MR_K_HC_DOWN_ROWS;

// Which pair of a tile's rows the lane holds as its i-th. In this order, what a lane passes on in the first
// two steps of sum_rows is always its upper half.
MR_DEVICE int own_pair(int i) {
    return i ^ lane_id() / 8;
}

// Sums a tile's eight rows over the warp in nine shuffles. Lane l gets the sum of row l / 4.
MR_DEVICE float sum_rows(float (&x)[DOWN_ROWS]) {
    MR_UNROLL
    for (int i = 0; i < 4; i++)
        x[i] += shuffle_xor(x[4 + i], 16);
    const float even = x[0] + shuffle_xor(x[2], 8), odd = x[1] + shuffle_xor(x[3], 8);
    const bool upper = lane_id() & 4;
    return warp_reduce_sum<4>((upper ? odd : even) + shuffle_xor(upper ? even : odd, 4));
}

// An octet of each row of a tile of down, times `norm`.
MR_DEVICE void load_down(const mr_k_matrix &matrix, int first_row, int column, const float *norm, bool live,
                         float (&w)[DOWN_ROWS][8]) {
    Words4 pairs[DOWN_ROWS / 2];
    uint32_t scales[DOWN_ROWS / 2];
    MR_UNROLL
    for (int i = 0; i < DOWN_ROWS / 2; i++) {
        const HcOctet at = hc_down_octet(matrix, 2 * own_pair(i), column);
        const uint8_t *tile = matrix.data + first_row / DOWN_ROWS * matrix.row_bytes;
        pairs[i] = load_streaming<Words4>(tile + at.codes);
        scales[i] = load_streaming<uint32_t>(tile + at.scale);
    }
    float norms[8];
    load_floats(norm + column, norms);
    MR_UNROLL
    for (int r = 0; r < DOWN_ROWS; r++) {
        const float scale = live ? hc_scale(scales[r / 2], r % 2) : 0;
        MR_UNROLL
        for (int i = 0; i < 8; i++)
            w[r][i] = hc_weight(pairs[r / 2].v[r % 2 * 2 + i / 4], i % 4, scale) * norms[i];
    }
}

// 1 / rms of stream y, with a warp for each row.
MR_DEVICE void find_scales(const mr_k_hc_pre &a) {
    static_assert(MR_DECODE_ROWS <= DOWN_WARPS, "a warp takes a row");
    constexpr int UNROLL = 10;
    await_previous_kernel();
    if (warp_id() >= (int)a.rows)
        return;
    const int at = warp_id() * MR_HC_STREAMS + block_y();
    float squares[4] = {};
    MR_NO_UNROLL
    for (uint32_t start = 4 * lane_id(); start < a.stride; start += UNROLL * 4 * WARP) {
        Floats4 x[UNROLL] = {};
        MR_UNROLL
        for (int i = 0; i < UNROLL; i++)
            if (start + i * 4 * WARP < a.stride)
                x[i] = load<Floats4>(a.streams + at * a.stride + start + i * 4 * WARP);
        MR_UNROLL
        for (int i = 0; i < 4 * UNROLL; i++)
            squares[i % 4] = fma_f32(x[i / 4].v[i % 4], x[i / 4].v[i % 4], squares[i % 4]);
    }
    const float sum = warp_reduce_sum((squares[0] + squares[1]) + (squares[2] + squares[3]));
    if (lane_id() == 0)
        a.scales[at] = inverse_rms(sum, a.hidden_size, a.epsilon);
}

// Block (x, y) takes a tile of down, or inject, for stream y, and a thread takes an octet of its columns. The
// last x finds the streams' RMS.
MR_EARLY_KERNEL(hc_down, MR_K_HC_DOWN_THREADS, 2, mr_k_hc_pre) {
    if (block_x() == grid_x() - 1) {
        find_scales(a);
        return;
    }
    const bool injects = block_x() * DOWN_ROWS >= (int)a.rank;
    const mr_k_matrix &matrix = injects ? a.inject : a.matrix;
    const int first_row = injects ? 0 : block_x() * DOWN_ROWS;
    const int stream = block_y(), stride = a.stride;
    float *sums = reinterpret_cast<float *>(shared_memory()); // [rows][DOWN_ROWS][DOWN_WARPS]

    MR_NO_UNROLL
    for (int start = 0; start < stride; start += 8 * MR_K_HC_DOWN_THREADS) {
        const bool live = start + 8 * thread_id() < stride;
        const int column = stream * stride + (live ? start + 8 * thread_id() : 0);
        float w[DOWN_ROWS][8], x[8];
        load_down(matrix, first_row, column, a.norm, live, w);
        const float *from = a.streams + column;
        float *to = sums + lane_id() / 4 * DOWN_WARPS + warp_id();
        await_previous_kernel();
        load_floats(from, x);
        MR_NO_UNROLL
        for (int left = a.rows; left; left--, to += DOWN_ROWS * DOWN_WARPS) {
            float dots[DOWN_ROWS] = {};
            MR_UNROLL
            for (int i = 0; i < 8 * DOWN_ROWS; i++)
                dots[i % 8] = fma_f32(w[i % 8][i / 8], x[i / 8], dots[i % 8]);
            if (left > 1)
                load_floats(from += MR_HC_STREAMS * stride, x);
            const float dot = sum_rows(dots);
            if (lane_id() % 4 == 0)
                *to = (start ? *to : 0) + dot;
        }
    }
    prefetch_share<MR_K_HC_DOWN_THREADS>(a.prefetch, block_x() * MR_HC_STREAMS + stream,
                                         (grid_x() - 1) * MR_HC_STREAMS);
    sync_threads();

    const int t = thread_id() / DOWN_ROWS, r = thread_id() % DOWN_ROWS;
    if (t >= (int)a.rows || first_row + r >= (int)matrix.rows)
        return;
    float dot = 0;
    MR_UNROLL
    for (int warp = 0; warp < DOWN_WARPS; warp++)
        dot += sums[thread_id() * DOWN_WARPS + warp];
    const int column = (injects ? padded(a.rank) : first_row) + r;
    a.partial[(t * a.partial_stride + column) * MR_HC_STREAMS + stream] = dot;
}

MR_DEVICE float mean(const float (&streams)[MR_HC_STREAMS]) {
    return (streams[0] + streams[1] + streams[2] + streams[3]) * (1.0f / MR_HC_STREAMS);
}

// One value of down n / 4, or of inject n / 4, from the streams' shares.
MR_DEVICE float mean_of_shares(const mr_k_hc_pre &a, int row, int column) {
    const Floats4 shares = load<Floats4>(a.partial + (row * a.partial_stride + column) * MR_HC_STREAMS);
    const Floats4 scales = load<Floats4>(a.scales + row * MR_HC_STREAMS);
    return mean({shares.v[0] * scales.v[0], shares.v[1] * scales.v[1], shares.v[2] * scales.v[2],
                 shares.v[3] * scales.v[3]});
}

// A group of up's activations: value = scale (256 high + low).
struct Planes {
    int8_t codes[2][MR_K_GROUP]; // high and low

    // A lane stores one value. Returns the scale, which is NaN if any value is.
    MR_MEMBER float quantize(float x) {
        const float scale = bits_float(warp_max(float_bits(absolute(x)))) * (1.0f / (127 * 256));
        const int code = round_to_int(x * (scale > 1e-36f && scale < 1e36f ? reciprocal(scale) : 0));
        codes[0][lane_id()] = (int8_t)((code + 128) >> 8);
        codes[1][lane_id()] = (int8_t)code;
        return scale;
    }
};

constexpr int UP_WARPS = MR_K_HC_UP_THREADS / WARP;

// A block's sums of one row are [streams][threads]. The gap after them avoids bank conflicts.
constexpr int UP_SUMS = MR_HC_STREAMS * MR_K_HC_UP_THREADS + 8;

// One group of the columns of a tile of up, for N rows of activations. A lane has a row in each stream.
template <int N>
struct UpGroup {
    Words4 codes[MR_HC_STREAMS][2];
    Words2 scales;

    MR_MEMBER UpGroup(const mr_k_matrix &matrix, int first_row, int column) {
        const int row = first_row + lane_id();
        MR_UNROLL
        for (int i = 0; i < 2 * MR_HC_STREAMS; i++)
            codes[i / 2][i % 2] = load_streaming<Words4>(
                matrix.data + hc_up_octet(matrix, i / 2, row, column + i % 2 * 16).codes);
        scales = load_streaming<Words2>(matrix.data + hc_up_octet(matrix, 0, row, column).scale);
        MR_UNROLL
        for (int i = 0; i < 8 * MR_HC_STREAMS; i++)
            codes[i / 8][i / 4 % 2].v[i % 4] ^= 0x80808080;
    }

    // Adds the products with the first `count` rows of activations to the warp's `sums`.
    MR_MEMBER void multiply(const Planes *x, const float (&x_scales)[N], int count, float *sums,
                            bool adds) const {
        MR_UNROLL
        for (int t = 0; t < N; t++)
            if (t < count)
                multiply_row(x[t], x_scales[t], sums + t * UP_SUMS + lane_id(), adds);
    }

    MR_MEMBER void multiply_row(const Planes &x, float scale, float *sums, bool adds) const {
        int dots[MR_HC_STREAMS] = {};
        MR_UNROLL
        for (int plane = 0; plane < 2; plane++) {
            const Words4 halves[] = {load<Words4>(x.codes[plane]), load<Words4>(x.codes[plane] + 16)};
            MR_UNROLL
            for (int i = 0; i < 8 * MR_HC_STREAMS; i++) {
                const int stream = i % MR_HC_STREAMS, word = i / MR_HC_STREAMS;
                dots[stream] = dp4a(codes[stream][word / 4].v[word % 4], halves[word / 4].v[word % 4],
                                    word ? dots[stream] : 256 * dots[stream]);
            }
        }
        MR_UNROLL
        for (int stream = 0; stream < MR_HC_STREAMS; stream++) {
            float *to = sums + stream * MR_K_HC_UP_THREADS;
            *to = fma_f32((float)dots[stream] * scale, hc_scale(scales.v[stream / 2], stream % 2),
                          adds ? *to : 0);
        }
    }
};

#ifdef MR_NARROW_MMA

// The same, with the same bits, on MMA: its eight columns are the two planes of four rows. Lane l has octet l
// % 4 of every eighth row from l / 4 on, and gets their products with row l % 4 of the activations.
template <>
struct UpGroup<4> {
    Words2 codes[MR_HC_STREAMS][4], scales[4];

    MR_MEMBER UpGroup(const mr_k_matrix &matrix, int first_row, int column) {
        MR_UNROLL
        for (int i = 0; i < 4 * MR_HC_STREAMS; i++) {
            const HcOctet at =
                hc_up_octet(matrix, i / 4, first_row + i % 4 * 8 + lane_id() / 4, column + lane_id() % 4 * 8);
            const Words2 biased = load_streaming<Words2>(matrix.data + at.codes);
            codes[i / 4][i % 4] = {{biased.v[0] ^ 0x80808080, biased.v[1] ^ 0x80808080}};
            if (i < 4)
                scales[i] = load_streaming<Words2>(matrix.data + at.scale);
        }
    }

    MR_MEMBER void multiply(const Planes *x, const float (&x_scales)[4], int, float *sums, bool adds) const {
        const int t = lane_id() % 4;
        const Words2 planes = load<Words2>(x->codes[0] + 8 * lane_id());
        const float scale = t & 2 ? (t & 1 ? x_scales[3] : x_scales[2]) : t & 1 ? x_scales[1] : x_scales[0];
        MR_UNROLL
        for (int i = 0; i < 4 * MR_HC_STREAMS; i += 2) {
            const int stream = i / 4;
            const Words2 *rows = codes[stream] + i % 4;
            uint32_t dots[4] = {};
            mma_i8_narrow(dots, {rows[0].v[0], rows[1].v[0], rows[0].v[1], rows[1].v[1]}, planes.v);
            MR_UNROLL
            for (int r = 0; r < 2; r++) {
                float *to =
                    sums + t * UP_SUMS + stream * MR_K_HC_UP_THREADS + (i % 4 + r) * 8 + lane_id() / 4;
                *to = fma_f32((float)(int)(256 * dots[2 * r] + dots[2 * r + 1]) * scale,
                              hc_scale(scales[i % 4 + r].v[stream / 2], stream % 2), adds ? *to : 0);
            }
        }
    }
};

#endif

// Block (x, y) computes 32 columns of u, which are one group to quantise, for the N rows from y * N on. A
// lane takes a column and a warp a group of the rank; then warp t finishes row t.
template <int N>
MR_DEVICE void hc_up(const mr_k_hc_pre &a) {
    const int stride = a.stride, rank = a.rank, column = block_x() * MR_K_GROUP + lane_id();
    const int first = block_y() * N, last = a.rows - 1, row = imin(first + warp_id(), last);
    float *sums = reinterpret_cast<float *>(shared_memory()); // [N][UP_SUMS]
    Planes *low_rank = reinterpret_cast<Planes *>(sums + N * UP_SUMS) + warp_id() * N;

    // A round takes as much of the rank as the block has threads.
    auto group_from = [&](int start) {
        const int own = start + warp_id() * MR_K_GROUP;
        return UpGroup<N>(a.matrix, block_x() * MR_K_GROUP, own < rank ? own : 0);
    };
    float shares[N], normed[MR_HC_STREAMS];
    auto gather = [&](int start) {
        MR_UNROLL
        for (int t = 0; t < N; t++)
            shares[t] = mean_of_shares(a, imin(first + t, last), imin(start + thread_id(), rank - 1));
    };
    UpGroup<N> w = group_from(0);
    await_previous_kernel();
    gather(0);
    MR_UNROLL
    for (int stream = 0; stream < MR_HC_STREAMS; stream++) {
        const int at = row * MR_HC_STREAMS + stream;
        normed[stream] = a.streams[at * stride + column] * a.scales[at] * a.norm[stream * stride + column];
    }
    MR_NO_UNROLL
    for (int start = 0;;) {
        float scales[N];
        MR_UNROLL
        for (int t = 0; t < N; t++)
            scales[t] = low_rank[t].quantize(start + thread_id() < rank ? silu(shares[t]) : 0);
        sync_warp();
        w.multiply(low_rank, scales, last + 1 - first, sums + warp_id() * WARP, start > 0);
        start += MR_K_HC_UP_THREADS;
        if (start >= rank)
            break;
        sync_warp();
        w = group_from(start);
        gather(start);
    }
    if (first == 0)
        prefetch_share<MR_K_HC_UP_THREADS>(a.prefetch, block_x(), grid_x());
    sync_threads();

    const int weight = MR_K_HC_UP_THREADS - 1 - thread_id();
    if (block_x() == 0 && first == 0 && a.inject.rows && weight < (int)a.rows * MR_HC_STREAMS)
        a.weights[weight] =
            2 * sigmoid(mean_of_shares(a, weight / MR_HC_STREAMS, padded(rank) + weight % MR_HC_STREAMS));
    if (warp_id() >= N || first + warp_id() > last)
        return;
    MR_UNROLL
    for (int stream = 0; stream < MR_HC_STREAMS; stream++) {
        float gate = 0;
        MR_UNROLL
        for (int warp = 0; warp < UP_WARPS; warp++)
            gate += sums[warp_id() * UP_SUMS + (stream * UP_WARPS + warp) * WARP + lane_id()];
        normed[stream] *= sigmoid(gate);
    }
    const float u[1] = {mean(normed)};
    store_activations(a.out, row * stride + column, u);
}

MR_EARLY_KERNEL(hc_up_one, MR_K_HC_UP_THREADS, 2, mr_k_hc_pre) {
    hc_up<1>(a);
}
MR_EARLY_KERNEL(hc_up_any, MR_K_HC_UP_THREADS, 2, mr_k_hc_pre) {
    hc_up<MR_K_FEW_ROWS>(a);
}
