// Reading the streams in a decode pass. A stream's RMS factors out of `down`, so the first kernel takes each
// stream alone and needs no pass over the streams before it.
#include "formats.h"

// N octets of a matrix, from row(i) and column first(i), with zeros from column `end` on. For the types that
// releases use here all loads are in flight together; the others share one loop.
template <int N, class Row, class First>
MR_DEVICE void load_octets(const mr_k_matrix &matrix, bool whole, Row row, First first, int end,
                           float (&w)[N][8]) {
    auto together = [&](auto format) {
        MR_UNROLL
        for (int i = 0; i < N; i++)
            whole_octet<decltype(format)::TYPE>(matrix_row(matrix, row(i)), first(i), w[i]);
    };
    if (whole && matrix.type == MR_BF16)
        return together(Format<MR_BF16>());
    if (whole && matrix.type == MR_Q8_0)
        return together(Format<MR_Q8_0>());
    float slow[N][8];
    MR_ROLLED
    for (int i = 0; i < N; i++)
        any_octet(matrix.type, matrix_row(matrix, row(i)), first(i), end, slow[i]);
    MR_UNROLL
    for (int i = 0; i < 8 * N; i++)
        w[i / 8][i % 8] = slow[i / 8][i % 8];
}

// Sums eight values over the warp in nine shuffles. Lane l gets the sum of value l / 4.
MR_DEVICE float sum_eight(float (&x)[8]) {
    MR_UNROLL
    for (int count = 4; count; count /= 2) {
        bool upper = lane_id() & 4 * count;
        MR_UNROLL
        for (int i = 0; i < count; i++)
            x[i] = (upper ? x[count + i] : x[i]) + shuffle_xor(upper ? x[i] : x[count + i], 4 * count);
    }
    return lane_sum<4>(x[0]);
}

// A block takes MR_K_DOWN_ROWS rows of down, or all of inject, for one stream.
MR_KERNEL(mix_down, MR_K_DOWN_THREADS, 2, mr_k_mixer) {
    constexpr int WARPS = MR_K_DOWN_THREADS / WARP, SUMS = MR_K_DOWN_ROWS + 1; // the last is of squares
    const int down_blocks = (a.down.rows + MR_K_DOWN_ROWS - 1) / MR_K_DOWN_ROWS;
    if (only_draws_ahead(a.ahead, down_blocks + (a.inject.rows > 0), MR_K_DOWN_THREADS))
        return;
    const bool injects = block_x() == down_blocks;
    const mr_k_matrix &matrix = injects ? a.inject : a.down;
    const int first_row = injects ? 0 : block_x() * MR_K_DOWN_ROWS;
    const int stream = block_y(), width = a.width, stride = a.out.stride;
    float *sums = reinterpret_cast<float *>(shared_memory()); // [rows][SUMS][WARPS]

    MR_ROLLED
    for (int start = 0; start < width; start += 8 * MR_K_DOWN_THREADS) {
        const bool live = start + 8 * thread_id() < width;
        const int column = live ? start + 8 * thread_id() : 0;
        const float *streams = a.streams + stream * stride + column;
        float norm[8], x[8], w[MR_K_DOWN_ROWS][8];
        load_floats(a.norm + stream * stride + column, norm);
        load_floats(streams, x);
        load_octets(
            matrix, width % 8 == 0, [&](int i) { return least(first_row + i, matrix.rows - 1); },
            [&](int) { return stream * width + column; }, (stream + 1) * width, w);
        MR_ROLLED
        for (int t = 0; t < (int)a.rows; t++) {
            float dots[MR_K_DOWN_ROWS] = {}, squares = 0;
            MR_UNROLL
            for (int i = 0; i < 8; i++) {
                float value = live ? x[i] : 0;
                squares = fused(value, value, squares);
                value *= norm[i];
                MR_UNROLL
                for (int r = 0; r < MR_K_DOWN_ROWS; r++)
                    dots[r] = fused(w[r][i], value, dots[r]);
            }
            if (t + 1 < (int)a.rows)
                load_floats(streams + (t + 1) * MR_STREAMS * stride, x);
            float dot = sum_eight(dots);
            squares = lane_sum(squares);
            if (lane_id() % 4 == 0 || lane_id() == 1) {
                float *to =
                    sums + (t * SUMS + (lane_id() == 1 ? SUMS - 1 : lane_id() / 4)) * WARPS + warp_id();
                *to = (start ? *to : 0) + (lane_id() == 1 ? squares : dot);
            }
        }
    }
    sync_block();

    const int t = thread_id() / MR_K_DOWN_ROWS, r = thread_id() % MR_K_DOWN_ROWS;
    if (t >= (int)a.rows || first_row + r >= (int)matrix.rows)
        return;
    float dot = 0, squares = 0;
    MR_UNROLL
    for (int warp = 0; warp < WARPS; warp++) {
        dot += sums[(t * SUMS + r) * WARPS + warp];
        squares += sums[(t * SUMS + SUMS - 1) * WARPS + warp];
    }
    float scale = inverse_rms(squares, width, a.epsilon);
    int at = t * MR_STREAMS + stream;
    a.partial[at * a.partial_stride + (injects ? a.down.rows : first_row) + r] = dot * scale;
    if (block_x() == 0 && r == 0)
        a.scales[at] = scale;
}

// The mean of the streams' shares of one row of down or inject.
MR_DEVICE float gathered(const mr_k_mixer &a, int t, int column) {
    const float *partial = a.partial + t * MR_STREAMS * a.partial_stride + column;
    float sum = 0;
    MR_UNROLL
    for (int stream = 0; stream < MR_STREAMS; stream++)
        sum += partial[stream * a.partial_stride];
    return sum * (1.0f / MR_STREAMS);
}

// A block makes one group of u. Eight lanes share a column's rows of up in two streams.
MR_KERNEL(mix_up, MR_K_UP_THREADS, 1, mr_k_mixer) {
    constexpr int SPAN = MR_K_UP_SPAN, DEPTH = SPAN / 64;
    const int width = a.width, stride = a.out.stride, rank = a.down.rows, rows = a.rows;
    if (only_draws_ahead(a.ahead, (width + MR_K_GROUP - 1) / MR_K_GROUP, MR_K_UP_THREADS))
        return;
    const int first_column = block_x() * MR_K_GROUP, span = (rank + SPAN - 1) / SPAN * SPAN;
    float *hidden = reinterpret_cast<float *>(shared_memory()); // [rows][span]
    float *gates = hidden + rows * span;                        // [rows][MR_STREAMS][MR_K_GROUP]

    constexpr int SHARE = MR_K_UP_THREADS / MR_STREAMS;
    draw_in(matrix_row(a.up, thread_id() / SHARE * width + first_column),
            least(MR_K_GROUP, width - first_column) * a.up.row_bytes, thread_id() % SHARE, SHARE);

    // Warp t finishes row t.
    float normed[MR_STREAMS] = {};
    if (warp_id() < rows) {
        MR_UNROLL
        for (int stream = 0; stream < MR_STREAMS; stream++) {
            int at = warp_id() * MR_STREAMS + stream, column = first_column + lane_id();
            normed[stream] =
                a.streams[at * stride + column] * a.scales[at] * a.norm[stream * stride + column];
        }
    }
    for (int i = thread_id(); i < rows * span; i += MR_K_UP_THREADS)
        hidden[i] = i % span < rank ? silu(gathered(a, i / span, i % span)) : 0;
    const int last = MR_K_UP_THREADS - 1 - thread_id();
    if (block_x() == 0 && a.inject.rows && last < rows * MR_STREAMS)
        a.weights[last] = 2 * sigmoid(gathered(a, last / MR_STREAMS, rank + last % MR_STREAMS));
    sync_block();

    const int part = lane_id() / 4, own = warp_id() % 8 * 4 + lane_id() % 4, pair = warp_id() / 8 * 2;
    const int column = least(first_column + own, width - 1);
    MR_ROLLED
    for (int start = 0; start < rank; start += SPAN) {
        float w[2 * DEPTH][8];
        auto first = [&](int i) { return start + (i / 2 * 8 + part) * 8; };
        load_octets(
            a.up, rank % 8 == 0, [&](int i) { return (pair + i % 2) * width + column; },
            [&](int i) { return first(i) < rank ? first(i) : 0; }, rank, w);
        MR_ROLLED
        for (int t = 0; t < rows; t++) {
            float dots[2] = {};
            MR_UNROLL
            for (int i = 0; i < 2 * DEPTH; i += 2) {
                float x[8];
                load_floats(hidden + t * span + first(i), x);
                MR_UNROLL
                for (int j = 0; j < 16; j++)
                    dots[j % 2] = fused(w[i + j % 2][j / 2], x[j / 2], dots[j % 2]);
            }
            bool second = part & 1;
            float dot = (second ? dots[1] : dots[0]) + shuffle_xor(second ? dots[0] : dots[1], 4);
            dot += shuffle_xor(dot, 8);
            dot += shuffle_xor(dot, 16);
            if (part < 2) {
                float *to = gates + (t * MR_STREAMS + pair + part) * MR_K_GROUP + own;
                *to = (start ? *to : 0) + dot;
            }
        }
    }
    sync_block();

    if (warp_id() >= rows)
        return;
    float u[1] = {0};
    MR_UNROLL
    for (int stream = 0; stream < MR_STREAMS; stream++)
        u[0] = fused(sigmoid(gates[(warp_id() * MR_STREAMS + stream) * MR_K_GROUP + lane_id()]),
                     normed[stream], u[0]);
    u[0] *= 1.0f / MR_STREAMS;
    publish(a.out, warp_id() * stride + first_column + lane_id(), u);
}
