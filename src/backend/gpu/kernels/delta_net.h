// Gated DeltaNet, the linear attention of most layers. For each token and value head, with a state S of [128
// keys][128 values]:
//
//   q, k, v = silu(causal conv of the projection, 4 taps);  q = l2norm(q) / sqrt(128),  k = l2norm(k)
//   decay   = exp(A softplus(alpha + dt_bias));             beta = sigmoid(projected beta)
//   delta   = beta (v - decay S^T k)
//   S       = decay S + k delta^T
//   out     = rmsnorm(S^T q) * sigmoid(gate)                silu(gate) in the Qwen3.5 family
//
// Value head h uses the q and k of key head h % key_heads. This is what delta_net.cu, for decode, and
// delta_prefill.cu share.
#ifndef MR_KERNELS_DELTA_NET_H
#define MR_KERNELS_DELTA_NET_H

#include "common.h"

// Where S[key][column] lies among its head's floats. It is the order in which decode's threads load them.
MR_DEVICE int state_index(int key, int column) {
    return (column % 2 * (MR_DELTA_HEAD / 32) + key / 32) * 4 * MR_K_DELTA_THREADS + column / 2 * 32 +
           key % 32;
}

MR_DEVICE const float *projected_row(const mr_k_delta &a, int row) {
    return a.projected + (size_t)row * a.projected_stride;
}

MR_DEVICE float warp_dot(const Floats4 &x, const Floats4 &y) {
    return warp_reduce_sum(fma_f32(x.v[0], y.v[0], x.v[1] * y.v[1]) +
                           fma_f32(x.v[2], y.v[2], x.v[3] * y.v[3]));
}

MR_DEVICE float softplus(float x) {
    if (x > 20)
        return x;
    float e = fast_exp(x); // where 1 + e would lose e's digits, a series takes over
    return e < 0.0625f ? e * fma_f32(e, fma_f32(e, fma_f32(e, -0.25f, 1.0f / 3), -0.5f), 1) : fast_log(1 + e);
}

struct DeltaGates {
    float log_decay, beta;
};

MR_DEVICE DeltaGates delta_gates(const mr_k_delta &a, int row, int head) {
    const float *projected = projected_row(a, row);
    return {a.decay[head] * softplus(projected[a.alpha_column + head] + a.dt_bias[head]),
            sigmoid(projected[a.beta_column + head])};
}

#endif
