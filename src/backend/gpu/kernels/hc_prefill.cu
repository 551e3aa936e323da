// Hyper-connections in prefill: the element-wise steps between the GEMMs. hc_decode.cu has the equations.
//
//   hc_post_norm    R[c] += w[c] y, then R[c] / rms(R[c]) as x16       R is [rows][4][stride]
//   hc_gemm_down    down n and inject n, in slices of the depth
//   hc_activate     silu(down n / 4), and w = 2 sigmoid(inject n / 4)
//   hc_gemm_up      u, in the GEMM's epilogue
#include "common.h"

// Here a thread's eight columns are two runs of four, GAP apart. Each of a warp's stores then fills whole
// sectors of the cache, where neighbouring columns would send every sector to L2 twice.
constexpr int GAP = MR_K_PAD / 2;

MR_DEVICE int first_column(int thread) {
    return thread / 8 * MR_K_PAD + thread % 8 * 4;
}

template <int DISTANCE = GAP>
MR_DEVICE void load_runs(const float *from, float (&x)[8]) {
    const Floats4 runs[] = {load<Floats4>(from), load<Floats4>(from + DISTANCE)};
    MR_UNROLL
    for (int i = 0; i < 8; i++)
        x[i] = runs[i / 4].v[i % 4];
}

MR_DEVICE void store_runs(float *to, const float (&x)[8]) {
    store(to, Floats4{{x[0], x[1], x[2], x[3]}});
    store(to + GAP, Floats4{{x[4], x[5], x[6], x[7]}});
}

MR_DEVICE void store_runs(uint16_t *to, const float (&x)[8]) {
    store(to, Words2{{pack_x16(x[0], x[1]), pack_x16(x[2], x[3])}});
    store(to + GAP, Words2{{pack_x16(x[4], x[5]), pack_x16(x[6], x[7])}});
}

// Adds up the partial results of a split-K GEMM, and loads UNROLL of them at a time.
template <int UNROLL = 1, int DISTANCE = GAP>
MR_DEVICE void sum_slices(const float *from, size_t stride, int slices, float (&sums)[8]) {
    load_runs<DISTANCE>(from, sums);
    MR_NO_UNROLL
    for (int start = 1; start < slices; start += UNROLL) {
        float x[UNROLL][8] = {};
        MR_UNROLL
        for (int i = 0; i < UNROLL; i++)
            if (start + i < slices)
                load_runs<DISTANCE>(from + (start + i) * stride, x[i]);
        MR_UNROLL
        for (int i = 0; i < 8 * UNROLL; i++)
            sums[i % 8] += x[i / 8][i % 8];
    }
}

// The MoE's output in eight columns, from the shared expert's in y: y = sigmoid(shared logit) y + the sum
// over picks of weight * result. Nothing waits for y or the logit before the first results are requested.
MR_DEVICE void sum_experts(const mr_k_hc_post &a, size_t row, int column, float (&y)[8]) {
    constexpr int UNROLL = 5;
    const uint32_t *slots = a.slots + row * a.used;
    const float *weights = a.weights + row * a.used;
    const float logit = a.shared_logits[row * a.logit_stride];
    MR_NO_UNROLL
    for (int start = 0; start < (int)a.used; start += UNROLL) {
        Words2 runs[UNROLL][2]; // bf16
        float factors[UNROLL];
        MR_UNROLL
        for (int i = 0; i < UNROLL; i++) {
            const int pick = imin(start + i, a.used - 1);
            const uint16_t *from = a.results + (size_t)slots[pick] * a.stride + column;
            runs[i][0] = load<Words2>(from);
            runs[i][1] = load<Words2>(from + GAP);
            factors[i] = weights[pick];
        }
        const float gate = start ? 1 : sigmoid(logit);
        MR_UNROLL
        for (float &value : y)
            value *= gate;
        MR_UNROLL
        for (int i = 0; i < 8 * UNROLL; i++) {
            const uint32_t pair = runs[i / 8][i / 4 % 2].v[i / 2 % 2];
            const float result = bits_float(i % 2 ? pair & 0xffff0000 : pair << 16);
            if (start + i / 8 < (int)a.used)
                y[i % 8] = fma_f32(factors[i / 8], result, y[i % 8]);
        }
    }
}

// A block takes a row, and a thread eight columns of each stream at a time. A thread's last ones are still in
// its registers when the RMS is known. The streams are loaded after y is summed, which leaves registers for a
// third block. Prefetching them to L2 meanwhile would cost a GPU that is bound by its memory.
MR_KERNEL(hc_post_norm, MR_K_HC_POST_THREADS, 3, mr_k_hc_post) {
    const size_t row = block_x();
    const int stride = a.stride;
    float *streams = a.streams + row * MR_HC_STREAMS * stride;
    float x[MR_HC_STREAMS][8] = {}, squares[MR_HC_STREAMS] = {};
    auto load_streams = [&](int column) {
        MR_UNROLL
        for (int stream = 0; stream < MR_HC_STREAMS; stream++)
            load_runs(streams + (stream * stride + column), x[stream]);
    };

    int column = first_column(thread_id());
    for (; column < stride; column += 8 * MR_K_HC_POST_THREADS) {
        float y[8] = {};
        if (a.y)
            sum_slices(a.y + row * stride + column, (size_t)grid_x() * stride, a.slices, y);
        if (a.results)
            sum_experts(a, row, column, y);
        load_streams(column);
        const Floats4 inject = a.inject ? load<Floats4>(a.inject + row * MR_HC_STREAMS) : Floats4{};
        MR_UNROLL
        for (int stream = 0; stream < MR_HC_STREAMS; stream++) {
            if (a.inject) {
                MR_UNROLL
                for (int i = 0; i < 8; i++)
                    x[stream][i] = fma_f32(inject.v[stream], y[i], x[stream][i]);
                store_runs(streams + (stream * stride + column), x[stream]);
            }
            MR_UNROLL
            for (int i = 0; i < 8; i++)
                squares[stream] = fma_f32(x[stream][i], x[stream][i], squares[stream]);
        }
    }
    block_reduce_sum<MR_K_HC_POST_THREADS / WARP>(squares, reinterpret_cast<float *>(shared_memory()));

    for (bool in_registers = true; (column -= 8 * MR_K_HC_POST_THREADS) >= 0; in_registers = false) {
        if (!in_registers)
            load_streams(column);
        MR_UNROLL
        for (int stream = 0; stream < MR_HC_STREAMS; stream++) {
            float scale = inverse_rms(squares[stream], a.hidden_size, a.epsilon);
            MR_UNROLL
            for (int i = 0; i < 8; i++)
                x[stream][i] *= scale;
            store_runs(a.normed + (row * MR_HC_STREAMS + stream) * stride + column, x[stream]);
        }
    }
}

// R += y, for a model with a single residual stream. A thread takes eight columns of row x.
MR_KERNEL(residual_add, MR_K_BLOCK_THREADS, 2, mr_k_hc_post) {
    const size_t row = block_x();
    const int column = first_column(block_y() * MR_K_BLOCK_THREADS + thread_id());
    if (column >= (int)a.stride)
        return;
    float x[8], y[8], *stream = a.streams + row * a.stride + column;
    load_runs(stream, x);
    sum_slices(a.y + row * a.stride + column, (size_t)grid_x() * a.stride, a.slices, y);
    if (a.results)
        sum_experts(a, row, column, y);
    MR_UNROLL
    for (int i = 0; i < 8; i++)
        x[i] += y[i];
    store_runs(stream, x);
}

// A thread takes an octet of a row. The octet after the low-rank values starts with the four of inject.
MR_KERNEL(hc_activate, MR_K_BLOCK_THREADS, 2, mr_k_hc_activate) {
    const uint32_t stride = padded(a.rank), octets = stride / 8 + 1;
    const uint32_t at = block_x() * MR_K_BLOCK_THREADS + thread_id(), column = at % octets * 8;
    const size_t row = at / octets;
    if (row >= a.rows)
        return;
    float sums[8];
    sum_slices<10, 4>(a.partial + row * a.columns + column, (size_t)a.rows * a.columns, a.slices, sums);
    const bool injects = column == stride;
    MR_UNROLL
    for (int i = 0; i < 8; i++) {
        const float mean = injects || column + i < a.rank ? sums[i] * (1.0f / MR_HC_STREAMS) : 0;
        sums[i] = sigmoid(mean) * (injects ? 2 : mean);
    }
    if (injects)
        store(a.weights + row * MR_HC_STREAMS, Floats4{{sums[0], sums[1], sums[2], sums[3]}});
    else
        store_x16(a.hidden + row * stride + column, sums);
}
