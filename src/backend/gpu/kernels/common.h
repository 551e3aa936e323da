// Small tools that most kernels share.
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
MR_DEVICE int least(int x, int y) {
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

// Over each run of LANES lanes that are APART apart; all of them get the result.
template <int LANES = WARP, int APART = 1>
MR_DEVICE float lane_sum(float value) {
    MR_UNROLL
    for (int mask = LANES / 2; mask; mask /= 2)
        value += shuffle_xor(value, mask * APART);
    return value;
}

// Another numbering of the threads, for teams of eight that all read the same 128 bytes of shared memory. A
// team's members are TEAM_APART lanes apart, since such a load takes half as long if neighbours share it.
constexpr int TEAM_APART = 2;
MR_DEVICE int team_thread() {
    return (thread_id() & ~15) | (thread_id() & 1) << 3 | (thread_id() >> 1 & 7);
}

// Sums over the block's WARPS warps, for every thread. `scratch` holds N * WARPS floats and is used once.
template <int WARPS, int N>
MR_DEVICE void block_sums(float (&values)[N], float *scratch) {
    MR_UNROLL
    for (int i = 0; i < N; i++) {
        float sum = lane_sum(values[i]);
        if (lane_id() == 0)
            scratch[i * WARPS + warp_id()] = sum;
    }
    sync_block();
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
    return fast_rsqrt(fused(squares, reciprocal((float)count), epsilon));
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

MR_DEVICE void load_shorts(const uint16_t *from, float (&x)[8]) {
    Words4 pairs = load<Words4>(from);
    MR_UNROLL
    for (int i = 0; i < 4; i++) {
        Floats2 pair = unpack_short(pairs.v[i]);
        x[2 * i] = pair.v[0];
        x[2 * i + 1] = pair.v[1];
    }
}

MR_DEVICE void store_shorts(uint16_t *to, const float (&x)[8]) {
    store(to, Words4{{pack_short(x[0], x[1]), pack_short(x[2], x[3]), pack_short(x[4], x[5]),
                      pack_short(x[6], x[7])}});
}

// silu(gate) * up, with zeros after the first `count`.
MR_DEVICE void gated_octet(const float *gate, const float *up, int count, float (&x)[8]) {
    float ups[8];
    load_floats(gate, x);
    load_floats(up, ups);
    MR_UNROLL
    for (int i = 0; i < 8; i++)
        x[i] = silu(i < count ? x[i] : 0) * (i < count ? ups[i] : 0);
}

// Stores elements i and i + 1 of a tile, for even i, as shorts. `at(j)` is where element j goes, or null.
template <class At>
MR_DEVICE void store_tile_pair(int i, float first, float second, At at) {
    uint32_t pair = pack_short(first, second);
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

// Q2_0's codes come out of a word in the order 0, 4, 8, 12, 1, 5 ... so its inputs are kept in that order.
MR_DEVICE int weave(int at) {
    return (at & ~15) | (at & 3) << 2 | (at >> 2 & 3);
}

// Rounds to 8 bits. Each lane of a warp has N values, which follow those of the lane before, and `at` is the
// index of its first in `out`. Lanes that are not `live` store nothing. The codes go to out.codes and to
// `woven`, whichever are set.
template <int N>
MR_DEVICE void store_codes(const mr_k_activations &out, int at, const float (&x)[N], bool live,
                           int8_t *woven = nullptr) {
    constexpr int LANES = MR_K_GROUP / N;
    uint32_t peak = 0; // compared as bits, so that a NaN wins and shows in the result
    MR_UNROLL
    for (int i = 0; i < N; i++) {
        uint32_t size = float_bits(absolute(x[i]));
        peak = size > peak ? size : peak;
    }
    MR_UNROLL
    for (int mask = LANES / 2; mask; mask /= 2) {
        uint32_t other = shuffle_xor(peak, mask);
        peak = other > peak ? other : peak;
    }
    float scale = bits_float(peak) * (1.0f / 127);
    float inverse = scale > 1e-36f && scale < 1e36f ? reciprocal(scale) : 0;
    struct alignas(N) {
        int8_t v[N];
    } codes;
    uint32_t sum = 0;
    MR_UNROLL
    for (int i = 0; i < N; i++) {
        int code = nearest(x[i] * inverse);
        codes.v[i] = (int8_t)code;
        sum += (uint32_t)code;
    }
    MR_UNROLL
    for (int mask = LANES / 4; mask; mask /= 2)
        sum += shuffle_xor(sum, mask);
    uint32_t upper = shuffle_xor(sum, LANES / 2);
    if (!live)
        return;
    if (out.codes)
        store(out.codes + at, codes);
    MR_UNROLL
    for (int i = 0; i < N; i++)
        if (woven)
            woven[weave(at + i)] = codes.v[i];
    if (lane_id() % LANES == 0)
        store(out.groups + at / MR_K_GROUP, Words2{{float_bits(scale), (sum & 0xffff) | upper << 16}});
}

// Likewise, in both forms.
template <int N>
MR_DEVICE void publish(const mr_k_activations &out, int at, const float (&x)[N], bool live = true,
                       int8_t *woven = nullptr) {
    MR_UNROLL
    for (int i = 0; i < N; i++)
        if (live)
            out.values[at + i] = x[i];
    store_codes(out, at, x, live, woven);
}

constexpr int CACHE_LINE = 128; // bytes

// Block `block` of `blocks`, each of THREADS threads, does its share.
template <int THREADS>
MR_DEVICE void draw_in(const mr_k_prefetch &ahead, int block, int blocks) {
    MR_ROLLED
    for (uint32_t at = (block * THREADS + thread_id()) * CACHE_LINE; at < ahead.bytes;
         at += blocks * THREADS * CACHE_LINE)
        prefetch(ahead.data + at);
}

// One of a sequence's inputs, for this row and the BACK tokens before it.
template <int BACK>
struct History {
    const float *batch; // this row's
    int batch_stride;
    float *sides;
    int width, before, read, written;
    int kept; // the row leaves at(0) to at(kept - 1) for the next pass

    MR_MEMBER History(const mr_k_row &row, mr_k_history history, const float *batch, int batch_stride)
        : batch(batch), batch_stride(batch_stride),
          sides(reinterpret_cast<float *>(row.state + history.offset)), width(history.width),
          before(row.before), read(row.side * (BACK + MR_K_SPECULATIVE) + row.rejected),
          written((1 - row.side) * (BACK + MR_K_SPECULATIVE) + row.after),
          kept(row.after == row.speculative ? BACK : row.after < row.speculative) {}

    MR_MEMBER const float *at(int back) const {
        return back <= before ? batch - (ptrdiff_t)back * batch_stride
                              : sides + (read + back - before - 1) * width;
    }

    // Where at(back) is left.
    MR_MEMBER float *next(int back) const { return sides + (written + back) * width; }
};

#endif
