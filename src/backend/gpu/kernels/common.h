// Helpers that most kernels share: reductions, activation functions, vector loads, quantisation of
// activations, and the history of earlier tokens. An "octet" is eight consecutive values of a row, a thread's
// usual unit of work.
#ifndef MR_KERNELS_COMMON_H
#define MR_KERNELS_COMMON_H

#include "args.h"
#include "port.h"

constexpr float LOWEST = -3.0e38f;

MR_DEVICE int lane_id() {
    return thread_id() % WARP;
}
MR_DEVICE int warp_id() {
    return thread_id() / WARP;
}
MR_DEVICE int imin(int x, int y) {
    return x < y ? x : y;
}
MR_DEVICE int padded(int values) {
    return (values + MR_K_PAD - 1) / MR_K_PAD * MR_K_PAD;
}

MR_DEVICE int byte_of(uint64_t list, int i) {
    return (int)(list >> 8 * i & 255);
}

template <class T>
MR_DEVICE T load(const void *from) {
    return *static_cast<const T *>(from);
}
template <class T>
MR_DEVICE void store(void *to, const T &value) {
    *static_cast<T *>(to) = value;
}

// Sums over each set of LANES lanes that are STRIDE apart. All of them get the result.
template <int LANES = WARP, int STRIDE = 1>
MR_DEVICE float warp_reduce_sum(float value) {
    MR_UNROLL
    for (int mask = LANES / 2; mask; mask /= 2)
        value += shuffle_xor(value, mask * STRIDE);
    return value;
}

// A permutation of thread_id(), for teams of eight threads that together read 128 bytes of shared memory. A
// team's members are TEAM_STRIDE lanes apart, because a load takes half as long if neighbouring lanes read
// the same address.
constexpr int TEAM_STRIDE = 2;
MR_DEVICE int team_thread() {
    return (thread_id() & ~15) | (thread_id() & 1) << 3 | (thread_id() >> 1 & 7);
}

// Sums over the block's WARPS warps, for every thread. `scratch` holds N * WARPS floats and is used once.
template <int WARPS, int N>
MR_DEVICE void block_reduce_sum(float (&values)[N], float *scratch) {
    MR_UNROLL
    for (int i = 0; i < N; i++) {
        float sum = warp_reduce_sum(values[i]);
        if (lane_id() == 0)
            scratch[i * WARPS + warp_id()] = sum;
    }
    sync_threads();
    MR_UNROLL
    for (int i = 0; i < N; i++) {
        values[i] = 0;
        MR_UNROLL
        for (int warp = 0; warp < WARPS; warp++)
            values[i] += scratch[i * WARPS + warp];
    }
}

MR_DEVICE float sigmoid(float x) {
    return reciprocal(1 + fast_exp(-x));
}
MR_DEVICE float silu(float x) {
    return x * sigmoid(x);
}
MR_DEVICE float inverse_rms(float squares, int count, float epsilon) {
    return fast_rsqrt(fma_f32(squares, reciprocal((float)count), epsilon));
}

MR_DEVICE void load_floats(const float *from, float (&x)[8]) {
    Floats4 low = load<Floats4>(from), high = load<Floats4>(from + 4);
    MR_UNROLL
    for (int i = 0; i < 4; i++) {
        x[i] = low.v[i];
        x[4 + i] = high.v[i];
    }
}

MR_DEVICE void store_floats(float *to, const float (&x)[8]) {
    store(to, Floats4{{x[0], x[1], x[2], x[3]}});
    store(to + 4, Floats4{{x[4], x[5], x[6], x[7]}});
}

MR_DEVICE void store_x16(uint16_t *to, const float (&x)[8]) {
    store(to,
          Words4{{pack_x16(x[0], x[1]), pack_x16(x[2], x[3]), pack_x16(x[4], x[5]), pack_x16(x[6], x[7])}});
}

// silu(gate) * up, with zeros after the first `count`.
MR_DEVICE void swiglu_octet(const float *gate, const float *up, int count, float (&x)[8]) {
    float ups[8];
    load_floats(gate, x);
    load_floats(up, ups);
    MR_UNROLL
    for (int i = 0; i < 8; i++)
        x[i] = silu(i < count ? x[i] : 0) * (i < count ? ups[i] : 0);
}

// Stores elements i and i + 1 of a tile, for even i, which `pair` holds in 16 bits each. `at(j)` is where
// element j goes, or null.
template <class At>
MR_DEVICE void store_tile_pair(int i, uint32_t pair, At at) {
    if (TILE_PAIRS) {
        if (uint16_t *to = at(i))
            store(to, pair);
        return;
    }
    if (uint16_t *to = at(i))
        *to = (uint16_t)pair;
    if (uint16_t *to = at(i + 1))
        *to = (uint16_t)(pair >> 16);
}

// A lane's N activations in int8, as ggml's Q8_1 has them: for each group of 32, scale = max|x| / 127 and
// code = round(x / scale). A lane's values follow those of the lane before.
template <int N, int GROUP = MR_K_GROUP>
struct Quantized {
    struct alignas(N) {
        int8_t v[N];
    } codes;
    float scale;
    uint32_t sum = 0; // of the lane's codes

    MR_MEMBER explicit Quantized(const float (&x)[N]) {
        uint32_t amax = 0; // compared as bits, so that a NaN wins and shows in the result
        MR_UNROLL
        for (int i = 0; i < N; i++) {
            uint32_t size = float_bits(absolute(x[i]));
            amax = size > amax ? size : amax;
        }
        MR_UNROLL
        for (int mask = GROUP / N / 2; mask; mask /= 2) {
            uint32_t other = shuffle_xor(amax, mask);
            amax = other > amax ? other : amax;
        }
        scale = bits_float(amax) * (1.0f / 127);
        const float inverse = scale > 1e-36f && scale < 1e36f ? reciprocal(scale) : 0;
        MR_UNROLL
        for (int i = 0; i < N; i++) {
            int code = round_to_int(x[i] * inverse);
            codes.v[i] = (int8_t)code;
            sum += (uint32_t)code;
        }
    }

    MR_MEMBER uint32_t word(int i) const {
        uint32_t four;
        __builtin_memcpy(&four, codes.v + 4 * i, sizeof four);
        return four;
    }
};

// Quantises a lane's activations, the first of which has index `at` in `out`. Lanes that are not `live` store
// nothing.
template <int N>
MR_DEVICE void quantize(const mr_k_activations &out, int at, const float (&x)[N], bool live) {
    constexpr int LANES = MR_K_GROUP / N;
    auto [codes, scale, sum] = Quantized<N>(x);
    MR_UNROLL
    for (int mask = LANES / 4; mask; mask /= 2)
        sum += shuffle_xor(sum, mask);
    uint32_t upper = shuffle_xor(sum, LANES / 2);
    if (!live)
        return;
    store(out.codes + at, codes);
    if (lane_id() % LANES == 0)
        store(out.groups + at / MR_K_GROUP, Words2{{float_bits(scale), (sum & 0xffff) | upper << 16}});
}

// Stores activations both as f32 and as int8.
template <int N>
MR_DEVICE void store_activations(const mr_k_activations &out, int at, const float (&x)[N], bool live = true) {
    MR_UNROLL
    for (int i = 0; i < N; i++)
        if (live)
            out.values[at + i] = x[i];
    quantize(out, at, x, live);
}

constexpr int CACHE_LINE = 128; // bytes

// Prefetches the share of `range` that falls to block `block` of `blocks`, each of THREADS threads.
template <int THREADS>
MR_DEVICE void prefetch_share(const mr_k_prefetch &range, int block, int blocks) {
    MR_NO_UNROLL
    for (uint32_t at = (block * THREADS + thread_id()) * CACHE_LINE; at < range.bytes;
         at += blocks * THREADS * CACHE_LINE)
        prefetch(range.data + at);
}

// One input of a sequence at this row and at the BACK tokens before it. A token is read from the batch if it
// is in this pass, and otherwise from the state's mr_k_history.
template <int BACK>
struct History {
    const float *batch; // this row's
    int batch_stride;
    float *buffers;
    int width, before, read, written;
    int kept; // the row saves at(0) to at(kept - 1) for the next pass

    MR_MEMBER History(const mr_k_row &row, mr_k_history history, const float *batch, int batch_stride)
        : batch(batch), batch_stride(batch_stride),
          buffers(reinterpret_cast<float *>(row.state + history.offset)), width(history.width),
          before(row.before), read(row.side * (BACK + MR_K_SPECULATIVE) + row.rejected),
          written((1 - row.side) * (BACK + MR_K_SPECULATIVE) + row.after),
          kept(row.after == row.speculative ? BACK : row.after < row.speculative) {}

    MR_MEMBER const float *at(int back) const {
        return back <= before ? batch - (ptrdiff_t)back * batch_stride
                              : buffers + (read + back - before - 1) * width;
    }

    // Where at(back) is saved.
    MR_MEMBER float *next(int back) const { return buffers + (written + back) * width; }
};

#endif
