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

// A warp's shared memory.
struct alignas(16) TopKShared {
    static constexpr int CANDIDATES = MR_MAX_USED * MR_MAX_EXPERTS / WARP;
    uint32_t maxima[WARP];
    uint32_t keys[CANDIDATES + 4]; // of the candidates, in the order of their experts, and then four zeros
    uint16_t experts[CANDIDATES];
    Words2 chosen[MR_MAX_USED]; // key and expert
};
static_assert(sizeof(TopKShared) <= sizeof(uint32_t[MR_K_TOP_K_WORDS]), "the host reserves too little");

// How many of the four keys from `first` on come before `key`, which is at `own` and not zero: those that are
// larger, or equal and earlier.
MR_DEVICE int count_before(const uint32_t *keys, int first, uint32_t key, int own) {
    const Words4 four = load<Words4>(keys + first);
    int count = 0;
    MR_UNROLL
    for (int i = 0; i < 4; i++)
        count += four.v[i] > (first + i < own ? key - 1 : key);
    return count;
}

// Each lane has a run of EACH experts. The top-k lie in the k runs with the largest maxima, and are no
// smaller than the least of those. That leaves hardly more than k candidates, each of which counts those
// before it. No step waits for a choice to be made, as it would if they were taken one by one.
template <int EACH>
MR_DEVICE Choice top_k_among(const float *logits, int experts, int used, TopKShared &shared) {
    const int lane = lane_id();
    uint32_t keys[EACH], best = 0;
    MR_UNROLL
    for (int i = 0; i < EACH; i += 4) {
        const int first = lane * EACH + i;
        const Floats4 four = load<Floats4>(logits + (first < experts ? first : 0));
        MR_UNROLL
        for (int j = 0; j < 4; j++) {
            keys[i + j] = first + j < experts ? ordered_bits(four.v[j]) : 0;
            best = keys[i + j] > best ? keys[i + j] : best;
        }
    }
    shared.maxima[lane] = best;
    sync_warp();
    int rank = 0;
    MR_UNROLL
    for (int first = 0; first < WARP; first += 4)
        rank += count_before(shared.maxima, first, best, lane);
    // With fewer than k runs, every expert is a candidate.
    const bool leading = best && rank < used;
    const uint32_t least = warp_max(leading && rank == used - 1 ? best : 1);

    int count = 0, at = 0, total = 0;
    MR_UNROLL
    for (int i = 0; i < EACH; i++)
        count += keys[i] >= least;
    MR_UNROLL
    for (int bit = 1; bit <= EACH; bit *= 2) {
        const uint32_t votes = warp_ballot(leading && count & bit);
        at += bit * popcount(votes & ((1u << lane) - 1));
        total += bit * popcount(votes);
    }
    MR_UNROLL
    for (int i = 0; i < EACH; i++) {
        if (leading && keys[i] >= least) {
            shared.keys[at] = keys[i];
            shared.experts[at++] = (uint16_t)(lane * EACH + i);
        }
    }
    if (lane < 4)
        shared.keys[total + lane] = 0;
    sync_warp();

    MR_NO_UNROLL
    for (int own = lane; own < total; own += WARP) {
        const Words2 candidate = {{shared.keys[own], shared.experts[own]}};
        rank = 0;
        MR_NO_UNROLL
        for (int first = 0; first < total; first += 4)
            rank += count_before(shared.keys, first, candidate.v[0], own);
        if (rank < used)
            shared.chosen[rank] = candidate;
    }
    sync_warp();

    auto logit = [](uint32_t key) { return bits_float(key >> 31 ? key ^ 1u << 31 : ~key); };
    const Words2 chosen = shared.chosen[lane < used ? lane : 0];
    const float weight = lane < used ? fast_exp(logit(chosen.v[0]) - logit(shared.chosen[0].v[0])) : 0;
    return {chosen.v[1], weight * reciprocal(warp_reduce_sum(weight))};
}

// Lane i of the warp gets choice i, best first; among equals the lower index wins. Whatever the logits hold,
// the experts are distinct and exist. `scratch` is MR_K_TOP_K_WORDS of shared memory.
MR_DEVICE Choice top_k_experts(const float *logits, int experts, int used, uint32_t *scratch) {
    constexpr int MAX = MR_MAX_EXPERTS / WARP;
    TopKShared &shared = *reinterpret_cast<TopKShared *>(scratch);
    return experts <= MR_MAX_EXPERTS / 2 ? top_k_among<MAX / 2>(logits, experts, used, shared)
                                         : top_k_among<MAX>(logits, experts, used, shared);
}

#endif
