// The dot product of 32 quantised weights with 32 int8 activations, on dp4a, as in llama.cpp's MMVQ. This
// form serves any type; dot_packed.h has a shorter one for packed weights:
//
//   w . x = x_scale * (w_scale * (sum(w_code * x_code) - BIAS * sum(x_code)) - w_offset * sum(x_code))
#ifndef MR_KERNELS_DOT_H
#define MR_KERNELS_DOT_H

#include "formats.h"

struct InputGroup {
    Words4 codes[2];
    Words2 header; // an mr_k_group

    MR_MEMBER InputGroup(const int8_t *from, const mr_k_group *group)
        : codes{load<Words4>(from), load<Words4>(from + 16)}, header(load<Words2>(group)) {}
    MR_MEMBER InputGroup(const mr_k_activations &in, uint32_t group)
        : InputGroup(in.codes + MR_K_GROUP * group, in.groups + group) {}

    // Returns sum + w . x.
    template <int T>
    MR_MEMBER float add(const Octet (&w)[4], float sum) const {
        using F = Format<T>;
        constexpr int PARTS = F::HALVES ? 2 : 1;
        const int totals[2] = {(int16_t)header.v[1], (int)header.v[1] >> 16};
        float value = 0;
        MR_UNROLL
        for (int part = 0; part < PARTS; part++) {
            const int total = F::HALVES ? totals[part] : totals[0] + totals[1];
            int dot = -F::BIAS * total;
            MR_UNROLL
            for (int l = 2 * part; l < 2 * part + 4 / PARTS; l++) {
                dot = dp4a(w[l].low, codes[l / 2].v[l % 2 * 2], dot);
                dot = dp4a(w[l].high, codes[l / 2].v[l % 2 * 2 + 1], dot);
            }
            value = part ? fma_f32(w[2].scale, (float)dot, value) : w[0].scale * (float)dot;
            if (F::OFFSET)
                value = fma_f32(-w[2 * part].offset, (float)total, value);
        }
        return fma_f32(value, bits_float(header.v[0]), sum);
    }
};

// The whole block computes the shared expert's hidden activations, silu(gate) * up, into shared memory:
// [count][padded width], as f32 or as int8. Row t's gate is at gate(t), and its up
// is `up` floats further on. A barrier must follow.
template <int THREADS, class Gate>
MR_DEVICE mr_k_activations swiglu_to_shared(uint8_t *memory, int width, int count, bool floats, int up,
                                            Gate gate) {
    const int stride = padded(width);
    int8_t *codes = reinterpret_cast<int8_t *>(memory);
    mr_k_activations rows = {reinterpret_cast<float *>(memory), codes,
                             reinterpret_cast<mr_k_group *>(memory + count * stride), (uint32_t)stride};
    // The warps take spans of 8 * WARP columns in turn, row after row.
    int t = 0, start = 8 * WARP * warp_id();
    const int span = (stride + 8 * WARP - 1) / (8 * WARP) * (8 * WARP);
    MR_NO_UNROLL
    for (;; start += 8 * THREADS) {
        for (; start >= span && t < count; start -= span)
            t++;
        if (t == count)
            break;
        const bool live = start + 8 * lane_id() < stride;
        const int column = live ? start + 8 * lane_id() : 0;
        float x[8];
        swiglu_octet(gate(t) + column, gate(t) + up + column, width - column, x);
        if (!floats)
            quantize(rows, t * stride + column, x, live);
        else if (live)
            store_floats(rows.values + t * stride + column, x);
    }
    return rows;
}

#endif
