// A row's choice of experts.
#ifndef MR_KERNELS_TOP_H
#define MR_KERNELS_TOP_H

#include "common.h"

struct Choice {
    uint32_t expert;
    float weight;
};

// Bits that compare as the floats do, and are never zero.
MR_DEVICE uint32_t ordered_bits(float value) {
    uint32_t bits = float_bits(value + 0.0f);
    bits = bits >> 31 ? ~bits : bits | 1u << 31;
    return bits ? bits : 1;
}

template <int EACH>
MR_DEVICE Choice choose_among(const float *logits, int experts, int used) {
    uint32_t keys[EACH];
    MR_UNROLL
    for (int i = 0; i < EACH; i++)
        keys[i] = i * WARP + lane_id() < experts ? ordered_bits(logits[i * WARP + lane_id()]) : 0;
    uint32_t own_expert = 0, own_key = 0;
    MR_ROLLED
    for (int choice = 0; choice < used; choice++) {
        uint32_t best = 0, expert = ~0u;
        MR_UNROLL
        for (int i = 0; i < EACH; i++)
            best = keys[i] > best ? keys[i] : best;
        best = warp_max(best);
        MR_UNROLL
        for (int i = EACH - 1; i >= 0; i--)
            expert = keys[i] == best ? i * WARP + lane_id() : expert;
        expert = ~warp_max(~expert);
        MR_UNROLL
        for (int i = 0; i < EACH; i++)
            keys[i] = expert == (uint32_t)(i * WARP + lane_id()) ? 0 : keys[i];
        if (lane_id() == choice) {
            own_expert = expert;
            own_key = best;
        }
    }
    uint32_t bits = own_key >> 31 ? own_key ^ 1u << 31 : ~own_key;
    float top = bits_float(shuffle(bits, 0));
    float weight = lane_id() < used ? fast_exp(bits_float(bits) - top) : 0;
    return {own_expert, weight * reciprocal(lane_sum(weight))};
}

// Lane i of the warp gets choice i, best first; among equals the lower index wins. Whatever the logits hold,
// the experts are distinct and exist.
MR_DEVICE Choice choose_experts(const float *logits, int experts, int used) {
    constexpr int MOST = MR_MAX_EXPERTS / WARP;
    return experts <= MR_MAX_EXPERTS / 2 ? choose_among<MOST / 2>(logits, experts, used)
                                         : choose_among<MOST>(logits, experts, used);
}

#endif
