// One group of weights times one group of a row in 8 bits: the step that all of a decode pass's quantised
// products are made of.
#ifndef MR_KERNELS_DOT_H
#define MR_KERNELS_DOT_H

#include "formats.h"

struct InputGroup {
    Words4 codes[2];
    Words2 about;

    MR_MEMBER InputGroup(const int8_t *from, const mr_k_group *group)
        : codes{load<Words4>(from), load<Words4>(from + 16)}, about(load<Words2>(group)) {}
    MR_MEMBER InputGroup(const mr_k_activations &in, uint32_t group)
        : InputGroup(in.codes + MR_K_GROUP * group, in.groups + group) {}

    // sum + the product with `w`.
    template <int T>
    MR_MEMBER float add(const Octet (&w)[4], float sum) const {
        using F = Format<T>;
        constexpr int PARTS = F::HALVES ? 2 : 1;
        const int totals[2] = {(int16_t)about.v[1], (int)about.v[1] >> 16};
        float value = 0;
        MR_UNROLL
        for (int part = 0; part < PARTS; part++) {
            const int total = F::HALVES ? totals[part] : totals[0] + totals[1];
            int dot = -F::BIAS * total;
            MR_UNROLL
            for (int l = 2 * part; l < 2 * part + 4 / PARTS; l++) {
                dot = dot4(w[l].low, codes[l / 2].v[l % 2 * 2], dot);
                dot = dot4(w[l].high, codes[l / 2].v[l % 2 * 2 + 1], dot);
            }
            value = part ? fused(w[2].scale, (float)dot, value) : w[0].scale * (float)dot;
            if (F::OFFSET)
                value = fused(-w[2 * part].offset, (float)total, value);
        }
        return fused(value, bits_float(about.v[0]), sum);
    }
};

// The block makes an expert's inner rows in shared memory: floats, or 8 bits that may be `woven`. Row t's
// gate and up are at gate(t) and `up` floats further on. A barrier must follow.
template <int THREADS, class Gate>
MR_DEVICE mr_k_activations make_hidden(uint8_t *memory, int width, int count, bool floats, bool woven, int up,
                                       Gate gate) {
    const int stride = padded(width);
    int8_t *codes = reinterpret_cast<int8_t *>(memory);
    mr_k_activations rows = {reinterpret_cast<float *>(memory), woven ? nullptr : codes,
                             reinterpret_cast<mr_k_group *>(memory + count * stride), (uint32_t)stride};
    // The warps take pieces of 8 * WARP columns in turn, row after row.
    int t = 0, start = 8 * WARP * warp_id();
    const int span = (stride + 8 * WARP - 1) / (8 * WARP) * (8 * WARP);
    MR_ROLLED
    for (;; start += 8 * THREADS) {
        for (; start >= span && t < count; start -= span)
            t++;
        if (t == count)
            break;
        const bool live = start + 8 * lane_id() < stride;
        const int column = live ? start + 8 * lane_id() : 0;
        float x[8];
        gated_octet(gate(t) + column, gate(t) + up + column, width - column, x);
        if (!floats)
            store_codes(rows, t * stride + column, x, live, woven ? codes : nullptr);
        else if (live)
            store_floats(rows.values + t * stride + column, x);
    }
    rows.codes = codes;
    return rows;
}

#endif
