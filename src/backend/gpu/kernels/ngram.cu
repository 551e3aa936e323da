// The n-gram embedding (GGUF's per-layer embedding, `ple`). With K = ple_key e and V = ple_value e already
// projected from the token's table rows e, for each residual stream c:
//
//   s[c] = rmsnorm(K[c]) . rmsnorm(R[c]) / sqrt(hidden)
//   G[c] = sigmoid(sign(s[c]) sqrt(max(|s[c]|, 1e-6))) V
//   N[c] = rmsnorm(G[c])
//   R[c] += G[c] + silu(W0 N[t-9] + W1 N[t-6] + W2 N[t-3] + W3 N[t])
//
// R is [rows][streams][stride]. Each norm has its own weights.
#include "common.h"

// Block (x, y) takes stream y of row x: it adds G to the stream, and overwrites K with N.
MR_KERNEL(ngram_gate, MR_K_BLOCK_THREADS, 4, mr_k_ngram) {
    const int hidden_size = a.hidden_size, offset = block_y() * hidden_size;
    float *projected = a.projected + (size_t)block_x() * a.projected_stride;
    float *key = projected + offset;
    const float *value = projected + a.value_column;
    float *stream = a.streams + ((size_t)block_x() * MR_HC_STREAMS + block_y()) * a.stride;

    enum { KEY, STREAM, VALUE, PRODUCT, SUMS };
    float sums[SUMS] = {};
    for (int i = thread_id(); i < hidden_size; i += MR_K_BLOCK_THREADS) {
        sums[KEY] = fma_f32(key[i], key[i], sums[KEY]);
        sums[STREAM] = fma_f32(stream[i], stream[i], sums[STREAM]);
        sums[VALUE] = fma_f32(value[i], value[i], sums[VALUE]);
        sums[PRODUCT] =
            fma_f32(key[i] * a.key_norm[offset + i], stream[i] * a.query_norm[offset + i], sums[PRODUCT]);
    }
    block_reduce_sum<MR_K_BLOCK_THREADS / WARP>(sums, reinterpret_cast<float *>(shared_memory()));

    float score = sums[PRODUCT] * inverse_rms(sums[KEY], hidden_size, a.epsilon) *
                  inverse_rms(sums[STREAM], hidden_size, a.epsilon) * fast_rsqrt((float)hidden_size);
    float size = maximum(absolute(score), 1e-6f), root = size * fast_rsqrt(size);
    float gate = sigmoid(score > 0 ? root : score < 0 ? -root : score);
    float scale = inverse_rms(gate * gate * sums[VALUE], hidden_size, a.epsilon);
    for (int i = thread_id(); i < hidden_size; i += MR_K_BLOCK_THREADS) {
        float gated = gate * value[i];
        stream[i] += gated;
        key[i] = gated * scale * a.conv_norm[offset + i];
    }
}

// The dilated causal convolution of N. A thread takes one channel of row x, and saves its history.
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
        sum = fma_f32(taps.v[tap], history.at(MR_K_NGRAM_BACK - tap * MR_NGRAM)[channel], sum);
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
