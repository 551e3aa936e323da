// The router's top-k: a warp finds the `used` largest of a row's logits, and their softmax.
#ifndef MR_KERNELS_TOP_K_H
#define MR_KERNELS_TOP_K_H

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

MR_DEVICE int first_lane_with(bool vote) {
    uint32_t votes = warp_ballot(vote);
    return popcount((votes - 1) & ~votes);
}

// Each lane holds the maximum of a run of EACH experts. When that expert is taken, the whole warp searches
// the run for its next maximum.
template <int EACH>
MR_DEVICE Choice top_k_among(const float *logits, int experts, int used, uint32_t *keys) {
    const int lane = lane_id();
    uint32_t best = 0;
    MR_UNROLL
    for (int i = 0; i < EACH; i += 4) {
        const int first = lane * EACH + i;
        Floats4 four = load<Floats4>(logits + (first < experts ? first : 0));
        MR_UNROLL
        for (int j = 0; j < 4; j++) {
            uint32_t key = first + j < experts ? ordered_bits(four.v[j]) : 0;
            keys[lane * (EACH + 1) + i + j] = key;
            best = key > best ? key : best;
        }
    }
    sync_warp();

    uint32_t own_expert = 0, own_key = 0;
    MR_NO_UNROLL
    for (int choice = 0; choice < used; choice++) {
        const uint32_t top = warp_max(best);
        const int run = first_lane_with(best == top);
        uint32_t *word = keys + run * (EACH + 1) + lane;
        const uint32_t key = lane < EACH ? *word : 0;
        const int within = first_lane_with(key == top);
        if (lane == within)
            *word = 0;
        const uint32_t next = warp_max(lane == within ? 0 : key);
        best = lane == run ? next : best;
        if (lane == choice) {
            own_expert = run * EACH + within;
            own_key = top;
        }
    }
    uint32_t bits = own_key >> 31 ? own_key ^ 1u << 31 : ~own_key;
    float top = bits_float(shuffle(bits, 0));
    float weight = lane < used ? fast_exp(bits_float(bits) - top) : 0;
    return {own_expert, weight * reciprocal(warp_reduce_sum(weight))};
}

// Lane i of the warp gets choice i, best first; among equals the lower index wins. Whatever the logits hold,
// the experts are distinct and exist. `keys` is MR_K_TOP_K_WORDS of shared memory.
MR_DEVICE Choice top_k_experts(const float *logits, int experts, int used, uint32_t *keys) {
    constexpr int MAX = MR_MAX_EXPERTS / WARP;
    return experts <= MR_MAX_EXPERTS / 2 ? top_k_among<MAX / 2>(logits, experts, used, keys)
                                         : top_k_among<MAX>(logits, experts, used, keys);
}

#endif
