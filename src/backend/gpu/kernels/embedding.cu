// What a token brings: its embedding and its n-gram rows.
#include "formats.h"

// A thread takes an octet of a row, for whichever outputs are set.
MR_KERNEL(dequantize_rows, MR_K_BLOCK_THREADS, 4, mr_k_dequantize_rows) {
    const int first = 8 * (block_y() * MR_K_BLOCK_THREADS + thread_id()), stride = padded(a.rows.cols);
    const size_t row = block_x();
    float x[8];
    any_octet(a.rows.type, matrix_row(a.rows, block_x()), first, a.rows.cols, x);
    if (a.out.values)
        publish(a.out, block_x() * stride + first, x, first < stride);
    if (first >= stride)
        return;
    if (a.x16)
        store_shorts(a.x16 + row * stride + first, x);
    for (int stream = 0; stream < (int)a.stream_count; stream++)
        store_floats(a.streams + (row * a.stream_count + stream) * stride + first, x);
}

// A block takes one stream of one row: adds the gated value to it, and replaces its key by the
// convolution's input.
MR_KERNEL(ngram_gate, MR_K_BLOCK_THREADS, 4, mr_k_ngram) {
    const int width = a.hidden_size, offset = block_y() * width;
    float *projected = a.projected + (size_t)block_x() * a.projected_stride;
    float *key = projected + offset;
    const float *value = projected + a.value_column;
    float *stream = a.streams + ((size_t)block_x() * MR_HC_STREAMS + block_y()) * a.stride;

    enum { KEY, STREAM, VALUE, PRODUCT, SUMS };
    float sums[SUMS] = {};
    for (int i = thread_id(); i < width; i += MR_K_BLOCK_THREADS) {
        sums[KEY] = fused(key[i], key[i], sums[KEY]);
        sums[STREAM] = fused(stream[i], stream[i], sums[STREAM]);
        sums[VALUE] = fused(value[i], value[i], sums[VALUE]);
        sums[PRODUCT] =
            fused(key[i] * a.key_norm[offset + i], stream[i] * a.query_norm[offset + i], sums[PRODUCT]);
    }
    block_sums<MR_K_BLOCK_THREADS / WARP>(sums, reinterpret_cast<float *>(shared_memory()));

    float score = sums[PRODUCT] * inverse_rms(sums[KEY], width, a.epsilon) *
                  inverse_rms(sums[STREAM], width, a.epsilon) * fast_rsqrt((float)width);
    float size = maximum(absolute(score), 1e-6f), root = size * fast_rsqrt(size);
    float gate = sigmoid(score > 0 ? root : score < 0 ? -root : score);
    float scale = inverse_rms(gate * gate * sums[VALUE], width, a.epsilon);
    for (int i = thread_id(); i < width; i += MR_K_BLOCK_THREADS) {
        float gated = gate * value[i];
        stream[i] += gated;
        key[i] = gated * scale * a.conv_norm[offset + i];
    }
}

MR_KERNEL(ngram_convolve, MR_K_BLOCK_THREADS, 4, mr_k_ngram) {
    const int channel = block_y() * MR_K_BLOCK_THREADS + thread_id(),
              channels = MR_HC_STREAMS * a.hidden_size;
    if (channel >= channels)
        return;
    const mr_k_row row = a.rows[block_x()];
    History<MR_K_NGRAM_BACK> history(row, a.history, a.projected + (size_t)block_x() * a.projected_stride,
                                     a.projected_stride);
    Floats4 taps = load<Floats4>(a.conv + MR_CONV_TAPS * channel);
    float sum = 0;
    MR_UNROLL
    for (int tap = 0; tap < MR_CONV_TAPS; tap++)
        sum = fused(taps.v[tap], history.at(MR_K_NGRAM_BACK - tap * MR_NGRAM)[channel], sum);
    a.streams[((size_t)block_x() * MR_HC_STREAMS + channel / a.hidden_size) * a.stride +
              channel % a.hidden_size] += silu(sum);
    if (!history.kept)
        return;
    float kept[MR_K_NGRAM_BACK];
    MR_UNROLL
    for (int back = 0; back < MR_K_NGRAM_BACK; back++)
        kept[back] = history.at(back)[channel];
    MR_UNROLL
    for (int back = 0; back < MR_K_NGRAM_BACK; back++)
        if (back < history.kept)
            history.next(back)[channel] = kept[back];
}
