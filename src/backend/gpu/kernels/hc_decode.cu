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
// (hc_weights.h), and the activations stay f32.
#include "hc_weights.h"

// Sums eight values over the warp in nine shuffles. Lane l gets the sum of value l / 4.
MR_DEVICE float sum_eight(float (&x)[8]) {
    MR_UNROLL
    for (int count = 4; count; count /= 2) {
        bool upper = lane_id() & 4 * count;
        MR_UNROLL
        for (int i = 0; i < count; i++)
            x[i] = (upper ? x[count + i] : x[i]) + shuffle_xor(upper ? x[i] : x[count + i], 4 * count);
    }
    return warp_reduce_sum<4>(x[0]);
}

// An octet of each row of a tile of down, times `norm`.
MR_DEVICE void load_down(const mr_k_matrix &matrix, int first_row, int column, const float *norm, bool live,
                         float (&w)[MR_K_HC_DOWN_ROWS][8]) {
    Words4 pairs[MR_K_HC_DOWN_ROWS / 2];
    MR_UNROLL
    for (int i = 0; i < MR_K_HC_DOWN_ROWS / 2; i++)
        pairs[i] =
            load_streaming<Words4>(matrix.data + hc_down_octet(matrix, first_row + 2 * i, column).codes);
    const Words4 scales =
        load_streaming<Words4>(matrix.data + hc_down_octet(matrix, first_row, column).scale);
    float norms[8];
    load_floats(norm + column, norms);
    MR_UNROLL
    for (int r = 0; r < MR_K_HC_DOWN_ROWS; r++) {
        const float scale = live ? hc_scale(scales.v[r / 2], r % 2) : 0;
        MR_UNROLL
        for (int i = 0; i < 8; i++)
            w[r][i] = hc_weight(pairs[r / 2].v[r % 2 * 2 + i / 4], i % 4, scale) * norms[i];
    }
}

// Block (x, y) takes a tile of down, or inject, for stream y, and a thread takes an octet of its columns.
MR_EARLY_KERNEL(hc_down, MR_K_HC_DOWN_THREADS, 2, mr_k_hc_pre) {
    constexpr int WARPS = MR_K_HC_DOWN_THREADS / WARP, SUMS = MR_K_HC_DOWN_ROWS + 1; // the last is of squares
    const bool injects = block_x() * MR_K_HC_DOWN_ROWS >= (int)a.rank;
    const mr_k_matrix &matrix = injects ? a.inject : a.matrix;
    const int first_row = injects ? 0 : block_x() * MR_K_HC_DOWN_ROWS;
    const int stream = block_y(), stride = a.stride;
    float *sums = reinterpret_cast<float *>(shared_memory()); // [rows][SUMS][WARPS]

    MR_NO_UNROLL
    for (int start = 0; start < stride; start += 8 * MR_K_HC_DOWN_THREADS) {
        const bool live = start + 8 * thread_id() < stride;
        const int column = stream * stride + (live ? start + 8 * thread_id() : 0);
        float w[MR_K_HC_DOWN_ROWS][8], x[8];
        load_down(matrix, first_row, column, a.norm, live, w);
        await_previous_kernel();
        load_floats(a.streams + column, x);
        MR_NO_UNROLL
        for (int t = 0; t < (int)a.rows; t++) {
            float dots[MR_K_HC_DOWN_ROWS] = {}, squares = 0;
            MR_UNROLL
            for (int i = 0; i < 8; i++) {
                squares = fma_f32(x[i], x[i], squares);
                MR_UNROLL
                for (int r = 0; r < MR_K_HC_DOWN_ROWS; r++)
                    dots[r] = fma_f32(w[r][i], x[i], dots[r]);
            }
            if (t + 1 < (int)a.rows)
                load_floats(a.streams + column + (t + 1) * MR_HC_STREAMS * stride, x);
            float dot = sum_eight(dots);
            squares = warp_reduce_sum(live ? squares : 0);
            if (lane_id() % 4 == 0 || lane_id() == 1) {
                float *to =
                    sums + (t * SUMS + (lane_id() == 1 ? SUMS - 1 : lane_id() / 4)) * WARPS + warp_id();
                *to = (start ? *to : 0) + (lane_id() == 1 ? squares : dot);
            }
        }
    }
    prefetch_share<MR_K_HC_DOWN_THREADS>(a.prefetch, block_x() * MR_HC_STREAMS + stream,
                                         grid_x() * MR_HC_STREAMS);
    sync_threads();

    const int t = thread_id() / MR_K_HC_DOWN_ROWS, r = thread_id() % MR_K_HC_DOWN_ROWS;
    if (t >= (int)a.rows || first_row + r >= (int)matrix.rows)
        return;
    float dot = 0, squares = 0;
    MR_UNROLL
    for (int warp = 0; warp < WARPS; warp++) {
        dot += sums[(t * SUMS + r) * WARPS + warp];
        squares += sums[(t * SUMS + SUMS - 1) * WARPS + warp];
    }
    float scale = inverse_rms(squares, a.hidden_size, a.epsilon);
    int at = t * MR_HC_STREAMS + stream;
    a.partial[at * a.partial_stride + (injects ? padded(a.rank) : first_row) + r] = dot * scale;
    if (block_x() == 0 && r == 0)
        a.scales[at] = scale;
}

MR_DEVICE float mean(const float (&streams)[MR_HC_STREAMS]) {
    return (streams[0] + streams[1] + streams[2] + streams[3]) * (1.0f / MR_HC_STREAMS);
}

// One value of down n / 4, or of inject n / 4, from the streams' shares.
MR_DEVICE float mean_of_shares(const mr_k_hc_pre &a, int row, int column) {
    const float *share = a.partial + row * MR_HC_STREAMS * a.partial_stride + column;
    return mean(
        {share[0], share[a.partial_stride], share[2 * a.partial_stride], share[3 * a.partial_stride]});
}

constexpr int UP_WARPS = MR_K_HC_UP_THREADS / WARP;

// One group of a lane's row of up, in each stream.
struct UpGroup {
    Words4 codes[MR_HC_STREAMS][2];
    Words2 scales;

    MR_MEMBER UpGroup(const mr_k_matrix &matrix, int row, int column) {
        MR_UNROLL
        for (int i = 0; i < 2 * MR_HC_STREAMS; i++)
            codes[i / 2][i % 2] = load_streaming<Words4>(
                matrix.data + hc_up_octet(matrix, i / 2, row, column + i % 2 * 16).codes);
        scales = load_streaming<Words2>(matrix.data + hc_up_octet(matrix, 0, row, column).scale);
    }

    // Adds the products with the N rows of x, [N][MR_K_GROUP], to `sums`, [N][streams][MR_K_HC_UP_THREADS].
    // Unrolled whole, it would need more registers than a Radeon has, so the second half moves down instead.
    template <int N>
    MR_MEMBER void multiply(const float *x, float *sums, bool adds) {
        float dots[N][MR_HC_STREAMS] = {};
        MR_NO_UNROLL
        for (int half = 0; half < MR_K_GROUP; half += 16) {
            MR_UNROLL
            for (int quad = 0; quad < 4; quad++) {
                Floats4 inputs[N];
                MR_UNROLL
                for (int t = 0; t < N; t++)
                    inputs[t] = load<Floats4>(x + t * MR_K_GROUP + half + 4 * quad);
                MR_UNROLL
                for (int i = 0; i < 4 * MR_HC_STREAMS; i++) {
                    const int stream = i % MR_HC_STREAMS, j = i / MR_HC_STREAMS;
                    const float code = hc_weight(codes[stream][0].v[quad], j, 1);
                    MR_UNROLL
                    for (int t = 0; t < N; t++)
                        dots[t][stream] = fma_f32(code, inputs[t].v[j], dots[t][stream]);
                }
            }
            MR_UNROLL
            for (auto &halves : codes)
                halves[0] = halves[1];
        }
        MR_UNROLL
        for (int i = 0; i < N * MR_HC_STREAMS; i++) {
            const int stream = i % MR_HC_STREAMS;
            float *to = sums + i * MR_K_HC_UP_THREADS;
            *to = fma_f32(dots[i / MR_HC_STREAMS][stream], hc_scale(scales.v[stream / 2], stream % 2),
                          adds ? *to : 0);
        }
    }
};

// Block (x, y) computes 32 columns of u, which are one group to quantise, for the N rows from y * N on. A
// lane takes a column and a warp a group of the rank; then warp t finishes row t.
template <int N>
MR_DEVICE void hc_up(const mr_k_hc_pre &a) {
    const int stride = a.stride, rank = a.rank, column = block_x() * MR_K_GROUP + lane_id();
    const int first = block_y() * N, last = a.rows - 1, row = imin(first + warp_id(), last);
    float *sums = reinterpret_cast<float *>(shared_memory()); // [N][streams][threads]
    float *low_rank = sums + N * MR_HC_STREAMS * MR_K_HC_UP_THREADS + warp_id() * N * MR_K_GROUP;

    // A round takes as much of the rank as the block has threads.
    auto group_from = [&](int start) {
        const int own = start + warp_id() * MR_K_GROUP;
        return UpGroup(a.matrix, column, own < rank ? own : 0);
    };
    float shares[N], normed[MR_HC_STREAMS];
    auto gather = [&](int start) {
        MR_UNROLL
        for (int t = 0; t < N; t++)
            shares[t] = mean_of_shares(a, imin(first + t, last), imin(start + thread_id(), rank - 1));
    };
    UpGroup w = group_from(0);
    await_previous_kernel();
    gather(0);
    MR_UNROLL
    for (int stream = 0; stream < MR_HC_STREAMS; stream++) {
        const int at = row * MR_HC_STREAMS + stream;
        normed[stream] = a.streams[at * stride + column] * a.scales[at] * a.norm[stream * stride + column];
    }
    MR_NO_UNROLL
    for (int start = 0;;) {
        MR_UNROLL
        for (int t = 0; t < N; t++)
            low_rank[t * MR_K_GROUP + lane_id()] = start + thread_id() < rank ? silu(shares[t]) : 0;
        sync_warp();
        w.multiply<N>(low_rank, sums + thread_id(), start > 0);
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
            gate += sums[((warp_id() * MR_HC_STREAMS + stream) * UP_WARPS + warp) * WARP + lane_id()];
        normed[stream] *= sigmoid(gate);
    }
    const float u[1] = {mean(normed)};
    store_activations(a.out, row * stride + column, u, true, a.interleaved);
}

MR_EARLY_KERNEL(hc_up_one, MR_K_HC_UP_THREADS, 2, mr_k_hc_pre) {
    hc_up<1>(a);
}
MR_EARLY_KERNEL(hc_up_any, MR_K_HC_UP_THREADS, 2, mr_k_hc_pre) {
    hc_up<MR_K_FEW_ROWS>(a);
}
