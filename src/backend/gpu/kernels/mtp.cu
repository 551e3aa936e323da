// The input of the MTP (multi-token prediction) layer, which drafts tokens for speculative decoding. For each
// residual stream c, with e the embedding of token t and R the streams at token t - 1:
//
//   x[c] = concat(rmsnorm(e), rmsnorm(R[c]))        [rows][streams][2 * hidden]
//
// A matvec or GEMM by eh_proj follows. With `joint_rms`, one RMS is taken over all streams. In a model with a
// single stream, R first passes through the output norm.
#include "formats.h"

constexpr int THREADS = MR_K_MTP_THREADS;

// Copies the values before column `end` to `to`, if that is set, and returns the sum of their squares.
MR_DEVICE float copy_octet(const float (&x)[8], int first, int end, float *to) {
    float squares = 0;
    MR_UNROLL
    for (int i = 0; i < 8; i++) {
        if (first + i < end) {
            squares = fma_f32(x[i], x[i], squares);
            if (to)
                to[first + i] = x[i];
        }
    }
    return squares;
}

// Block (x, y) takes stream y of row x. A main pass also saves its streams in their history. A draft pass
// clears them, because the projection that follows does not write their padding.
template <int STREAMS>
MR_DEVICE void mtp_input(const mr_k_mtp_input &a) {
    const int hidden_size = a.embeddings.cols, stride = padded(hidden_size), wide = padded(2 * hidden_size),
              own = block_y();
    const size_t index = block_x();
    const mr_k_row row = a.rows[index];
    float *streams = a.streams + index * STREAMS * stride;
    const History<1> history(row, a.history, streams, STREAMS * stride);
    const bool drafted = a.draft && row.chained;
    const float *previous = drafted ? reinterpret_cast<const float *>(row.state + a.drafted) : history.at(1);
    float *scratch = reinterpret_cast<float *>(shared_memory()), *concatenated = scratch + MR_K_MTP_SUMS;

    for (int at = thread_id() * CACHE_LINE / (int)sizeof(float); at < wide;
         at += THREADS * CACHE_LINE / (int)sizeof(float))
        prefetch(a.norm + own * wide + at);

    float squares[STREAMS == 1 ? 3 : 2] =
        {}; // of the token, the streams, and the stream before its output norm
    MR_NO_UNROLL
    for (int first = 8 * thread_id(); first < stride; first += 8 * THREADS) {
        float x[STREAMS][8] = {}, token[8], now[8] = {};
        MR_UNROLL
        for (int stream = 0; stream < STREAMS; stream++)
            if (stream == own || row.joint_rms)
                load_floats(previous + stream * stride + first, x[stream]);
        if (!a.draft && history.kept)
            load_floats(streams + own * stride + first, now);
        any_octet(a.embeddings.type, matrix_row(a.embeddings, block_x()), first, hidden_size, token);
        if (a.draft || history.kept)
            store_floats((a.draft ? streams : history.next(0)) + own * stride + first, now);
        if constexpr (STREAMS == 1) {
            float norm[8];
            load_floats(a.output_norms[drafted] + first, norm);
            squares[2] += copy_octet(x[0], first, hidden_size, nullptr);
            MR_UNROLL
            for (int i = 0; i < 8; i++)
                x[0][i] *= norm[i];
        }
        squares[0] += copy_octet(token, first, hidden_size, concatenated);
        MR_UNROLL
        for (int stream = 0; stream < STREAMS; stream++)
            squares[1] += copy_octet(x[stream], first, hidden_size,
                                     stream == own ? concatenated + hidden_size : nullptr);
    }
    block_reduce_sum<THREADS / WARP>(squares, scratch);
    float output_scale = 1;
    if constexpr (STREAMS == 1)
        output_scale = inverse_rms(squares[2], hidden_size, a.epsilon);
    const float token_scale = inverse_rms(squares[0], hidden_size, a.epsilon),
                stream_scale = output_scale * inverse_rms(squares[1] * output_scale * output_scale,
                                                          row.joint_rms ? STREAMS * hidden_size : hidden_size,
                                                          a.epsilon);

    MR_NO_UNROLL
    for (int start = 0; start < wide; start += 8 * THREADS) {
        const bool live = start + 8 * thread_id() < wide;
        const int first = live ? start + 8 * thread_id() : 0;
        const size_t at = (index * STREAMS + own) * wide + first;
        float x[8], norm[8];
        load_floats(a.norm + own * wide + first, norm);
        load_floats(concatenated + first, x);
        MR_UNROLL
        for (int i = 0; i < 8; i++)
            x[i] = first + i < 2 * hidden_size
                       ? x[i] * (first + i < hidden_size ? token_scale : stream_scale) * norm[i]
                       : 0;
        if (!a.x16)
            store_activations(a.out, (int)at, x, live);
        else if (live)
            store_x16(a.x16 + at, x);
    }
}

MR_KERNEL(mtp_input_hc, THREADS, 2, mr_k_mtp_input) {
    mtp_input<MR_HC_STREAMS>(a);
}
MR_KERNEL(mtp_input_single, THREADS, 2, mr_k_mtp_input) {
    mtp_input<1>(a);
}

// Saves the streams at the end of a draft pass, as the input of the next draft. Block (x, y) takes stream y
// of row x.
MR_KERNEL(mtp_save_hidden, THREADS, 2, mr_k_mtp_input) {
    const int stride = padded(a.embeddings.cols);
    const float *from = a.streams + (block_x() * a.stream_count + block_y()) * stride;
    float *to = reinterpret_cast<float *>(a.rows[block_x()].state + a.drafted) + block_y() * stride;
    for (int first = 8 * thread_id(); first < stride; first += 8 * THREADS) {
        float x[8];
        load_floats(from + first, x);
        store_floats(to + first, x);
    }
}
