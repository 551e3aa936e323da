// Hyper-connections in decode: hc_pre, which mixes the four residual streams R into a sublayer's input.
//
//   n = rmsnorm(R[c]), for each stream c      R and n are [rows][4][hidden]
//   g = sigmoid(up silu(down n / 4))          down is [rank][4 * hidden], up is [4 * hidden][rank]
//   u = mean over c of g[c] * n[c]            [rows][hidden]: the sublayer's input
//   w = 2 sigmoid(inject n / 4)               [rows][4]: the weights of hc_post, R[c] += w[c] y
//
// hc_down computes down n and inject n, and hc_up the rest. A stream's RMS factors out of its share of those
// sums, so hc_down takes each stream alone and needs no normalisation pass before it. In decode, hc_post is
// fused into the kernel that produces y: see matvec.cu and moe_combine.cu.
#include "formats.h"

// N octets of a matrix, from row(i) and column first(i), with zeros from column `end` on. A BF16 kernel has
// only bf16 rows of whole octets, whose loads can stay in flight while it does something else.
template <bool BF16, int N>
struct Octets {
    Words4 pairs[N];
    float w[N][8];

    template <class Row, class First>
    MR_MEMBER void fetch(const mr_k_matrix &matrix, Row row, First first, int end) {
        auto source = [&](int i) { return matrix.data + (uint32_t)row(i) * matrix.row_bytes; };
        if constexpr (BF16) {
            MR_UNROLL
            for (int i = 0; i < N; i++)
                pairs[i] = load_streaming<Words4>(source(i) + 2 * first(i));
        } else if (matrix.type == MR_Q8_0) {
            MR_UNROLL
            for (int i = 0; i < N; i++)
                whole_octet<MR_Q8_0>(source(i), first(i), w[i]);
        } else {
            // Each octet enters at the end and moves down, since registers cannot be indexed.
            MR_UNROLL
            for (int j = 0; j < 8 * N; j++)
                w[j / 8][j % 8] = 0;
            MR_NO_UNROLL
            for (int i = 0; i < N; i++) {
                MR_UNROLL
                for (int j = 0; j < 8 * (N - 1); j++)
                    w[j / 8][j % 8] = w[j / 8 + 1][j % 8];
                any_octet(matrix.type, source(i), first(i), end, w[N - 1]);
            }
        }
    }

    MR_MEMBER float at(int i, int j) const {
        return !BF16 ? w[i][j] : bits_float(j % 2 ? pairs[i].v[j / 2] & 0xffff0000 : pairs[i].v[j / 2] << 16);
    }
};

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

// Block (x, y) takes MR_K_HC_DOWN_ROWS rows of down, or all of inject, for stream y, and a thread takes an
// octet of their columns. The BF16 kernel needs the block to cover a stream in a single round.
template <bool BF16>
MR_DEVICE void hc_down(const mr_k_hc_pre &a) {
    constexpr int WARPS = MR_K_HC_DOWN_THREADS / WARP, SUMS = MR_K_HC_DOWN_ROWS + 1; // the last is of squares
    const bool injects = block_x() * MR_K_HC_DOWN_ROWS >= (int)a.rank;
    const mr_k_matrix &matrix = injects ? a.inject : a.matrix;
    const int first_row = injects ? 0 : block_x() * MR_K_HC_DOWN_ROWS;
    const int stream = block_y(), hidden_size = a.hidden_size, stride = a.stride;
    float *sums = reinterpret_cast<float *>(shared_memory()); // [rows][SUMS][WARPS]

    MR_NO_UNROLL
    for (int start = 0; start < (BF16 ? 1 : hidden_size); start += 8 * MR_K_HC_DOWN_THREADS) {
        const bool live = start + 8 * thread_id() < hidden_size;
        const int column = live ? start + 8 * thread_id() : 0;
        const float *streams = a.streams + stream * stride + column;
        float norm[8], x[8];
        Octets<BF16, MR_K_HC_DOWN_ROWS> w;
        w.fetch(
            matrix, [&](int i) { return imin(first_row + i, matrix.rows - 1); },
            [&](int) { return stream * hidden_size + column; }, (stream + 1) * hidden_size);
        load_floats(a.norm + stream * stride + column, norm);
        load_floats(streams, x);
        float scaled[MR_K_HC_DOWN_ROWS][8];
        MR_UNROLL
        for (int i = 0; i < 8 * MR_K_HC_DOWN_ROWS; i++)
            scaled[i / 8][i % 8] = w.at(i / 8, i % 8) * (live ? norm[i % 8] : 0);
        MR_NO_UNROLL
        for (int t = 0; t < (int)a.rows; t++) {
            float dots[MR_K_HC_DOWN_ROWS] = {}, squares = 0;
            MR_UNROLL
            for (int i = 0; i < 8; i++) {
                squares = fma_f32(x[i], x[i], squares);
                MR_UNROLL
                for (int r = 0; r < MR_K_HC_DOWN_ROWS; r++)
                    dots[r] = fma_f32(scaled[r][i], x[i], dots[r]);
            }
            if (t + 1 < (int)a.rows)
                load_floats(streams + (t + 1) * MR_HC_STREAMS * stride, x);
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
    float scale = inverse_rms(squares, hidden_size, a.epsilon);
    int at = t * MR_HC_STREAMS + stream;
    a.partial[at * a.partial_stride + (injects ? padded(a.rank) : first_row) + r] = dot * scale;
    if (block_x() == 0 && r == 0)
        a.scales[at] = scale;
}

MR_DEVICE float mean(const float (&streams)[MR_HC_STREAMS]) {
    return (streams[0] + streams[1] + streams[2] + streams[3]) * (1.0f / MR_HC_STREAMS);
}

// A block computes 32 columns of u for all rows, which is one group to quantise. A team of eight threads
// takes one column's rows of up in two streams.
template <bool BF16>
MR_DEVICE void hc_up(const mr_k_hc_pre &a) {
    constexpr int SPAN = MR_K_HC_UP_SPAN, DEPTH = SPAN / 64;
    const int hidden_size = a.hidden_size, stride = a.stride, rank = a.rank, rows = a.rows;
    const int first_column = block_x() * MR_K_GROUP;
    float *low_rank = reinterpret_cast<float *>(shared_memory()); // [rows][half of an octet][octet][4]
    float *gates = low_rank + rows * SPAN;                        // [rows][MR_HC_STREAMS][MR_K_GROUP]
    const int part = team_thread() % 8, own = team_thread() / 8 % MR_K_GROUP, pair = warp_id() / 8 * 2;
    const int column = imin(first_column + own, hidden_size - 1);

    float normed[MR_HC_STREAMS] = {}; // the last warps finish a row each
    MR_NO_UNROLL
    for (int start = 0; start < rank; start += SPAN) {
        // A thread computes four values of silu(down n / 4). These small loads go first, so that they do not
        // queue behind the weights.
        constexpr int QUADS = SPAN / 4;
        Floats4 shares[MR_HC_STREAMS];
        auto gather = [&](int item) {
            const int from = start + item % QUADS * 4;
            const float *partial = a.partial + item / QUADS * MR_HC_STREAMS * a.partial_stride + from;
            MR_UNROLL
            for (int stream = 0; stream < MR_HC_STREAMS; stream++)
                shares[stream] = item < rows * QUADS && from < rank
                                     ? load<Floats4>(partial + stream * a.partial_stride)
                                     : Floats4{};
        };
        gather(thread_id());
        Octets<BF16, 2 * DEPTH> w;
        w.fetch(
            a.matrix, [&](int i) { return (pair + i % 2) * hidden_size + column; },
            [&](int i) {
                int first = start + (i / 2 * 8 + part) * 8;
                return first < rank ? first : 0;
            },
            rank);
        MR_NO_UNROLL
        for (int item = thread_id(); item < rows * QUADS; item += MR_K_HC_UP_THREADS) {
            if (item != thread_id())
                gather(item);
            Floats4 four;
            MR_UNROLL
            for (int i = 0; i < 4; i++)
                four.v[i] = silu(mean({shares[0].v[i], shares[1].v[i], shares[2].v[i], shares[3].v[i]}));
            store(low_rank + item / QUADS * SPAN + item % 2 * (SPAN / 2) + item % QUADS / 2 * 4, four);
        }
        const int last = MR_K_HC_UP_THREADS - 1 - thread_id(), finished = last / WARP;
        if (finished < rows) {
            MR_UNROLL
            for (int stream = 0; stream < MR_HC_STREAMS; stream++) {
                int at = finished * MR_HC_STREAMS + stream, from = first_column + lane_id();
                normed[stream] =
                    a.streams[at * stride + from] * a.scales[at] * a.norm[stream * stride + from];
            }
        }
        if (block_x() == 0 && a.inject.rows && last < rows * MR_HC_STREAMS) {
            const float *share = a.partial + last / MR_HC_STREAMS * MR_HC_STREAMS * a.partial_stride +
                                 padded(rank) + last % MR_HC_STREAMS;
            a.weights[last] = 2 * sigmoid(mean({share[0], share[a.partial_stride],
                                                share[2 * a.partial_stride], share[3 * a.partial_stride]}));
        }
        sync_threads();
        if (start == 0)
            prefetch_share<MR_K_HC_UP_THREADS>(a.prefetch, block_x(), grid_x());

        MR_NO_UNROLL
        for (int t = 0; t < rows; t++) {
            float dots[2] = {};
            MR_UNROLL
            for (int i = 0; i < 2 * DEPTH; i++) {
                Floats4 x = load<Floats4>(low_rank + t * SPAN + i % 2 * (SPAN / 2) + (i / 2 * 8 + part) * 4);
                MR_UNROLL
                for (int j = 0; j < 8; j++)
                    dots[j % 2] =
                        fma_f32(w.at(i / 2 * 2 + j % 2, i % 2 * 4 + j / 2), x.v[j / 2], dots[j % 2]);
            }
            bool second = part & 4;
            float dot = warp_reduce_sum<4, TEAM_STRIDE>(
                (second ? dots[1] : dots[0]) + shuffle_xor(second ? dots[0] : dots[1], 4 * TEAM_STRIDE));
            if (part % 4 == 0) {
                float *to = gates + (t * MR_HC_STREAMS + pair + second) * MR_K_GROUP + own;
                *to = (start ? *to : 0) + dot;
            }
        }
        sync_threads();
    }

    const int t = MR_K_HC_UP_THREADS / WARP - 1 - warp_id();
    if (t >= rows)
        return;
    MR_UNROLL
    for (int stream = 0; stream < MR_HC_STREAMS; stream++)
        normed[stream] *= sigmoid(gates[(t * MR_HC_STREAMS + stream) * MR_K_GROUP + lane_id()]);
    const float u[1] = {mean(normed)};
    store_activations(a.out, t * stride + first_column + lane_id(), u, true, a.interleaved);
}

MR_KERNEL(hc_down_bf16, MR_K_HC_DOWN_THREADS, 2, mr_k_hc_pre) {
    hc_down<true>(a);
}
MR_KERNEL(hc_down_any, MR_K_HC_DOWN_THREADS, 2, mr_k_hc_pre) {
    hc_down<false>(a);
}
MR_KERNEL(hc_up_bf16, MR_K_HC_UP_THREADS, 1, mr_k_hc_pre) {
    hc_up<true>(a);
}
MR_KERNEL(hc_up_any, MR_K_HC_UP_THREADS, 1, mr_k_hc_pre) {
    hc_up<false>(a);
}
