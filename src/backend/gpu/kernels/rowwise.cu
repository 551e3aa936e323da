// Operations on whole rows: RMSNorm for models with a single residual stream, SwiGLU, and control vectors.
#include "common.h"

constexpr int THREADS = MR_K_ROW_THREADS;

// The sum of x * y over a padded row, for every thread of the block.
MR_DEVICE float row_dot(const float *x, const float *y, int stride) {
    float sum[1] = {};
    MR_NO_UNROLL
    for (int first = 8 * thread_id(); first < stride; first += 8 * THREADS) {
        float left[8], right[8];
        load_floats(x + first, left);
        load_floats(y + first, right);
        MR_UNROLL
        for (int i = 0; i < 8; i++)
            sum[0] = fma_f32(left[i], right[i], sum[0]);
    }
    block_reduce_sum<THREADS / WARP>(sum, reinterpret_cast<float *>(shared_memory()));
    return sum[0];
}

// u = rmsnorm(R) and w = 1: hc_pre for a single stream. R is [rows][stride], and a block takes a row.
MR_KERNEL(rms_norm, THREADS, 2, mr_k_norm) {
    const int stride = padded(a.hidden_size);
    const size_t start = (size_t)block_x() * stride;
    if (thread_id() * CACHE_LINE < stride * (int)sizeof(float))
        prefetch(a.norm + thread_id() * (CACHE_LINE / sizeof(float)));
    if (thread_id() == 0)
        a.weights[block_x()] = 1;
    const float *stream = a.streams + start;
    const float scale = inverse_rms(row_dot(stream, stream, stride), a.hidden_size, a.epsilon);
    MR_NO_UNROLL
    for (int done = 0; done < stride; done += 8 * THREADS) {
        const bool live = done + 8 * thread_id() < stride;
        const int first = live ? done + 8 * thread_id() : 0;
        float x[8], norm[8];
        load_floats(stream + first, x);
        load_floats(a.norm + first, norm);
        MR_UNROLL
        for (int i = 0; i < 8; i++)
            x[i] *= scale * norm[i];
        if (!a.x16)
            store_activations(a.out, (int)start + first, x, live);
        else if (live)
            store_x16(a.x16 + start + first, x);
    }
}

// silu(gate) * up of a dense FFN in decode, as f32 and int8. A thread takes an octet of row y.
MR_KERNEL(swiglu_decode, MR_K_BLOCK_THREADS, 4, mr_k_swiglu_decode) {
    const int column = 8 * (block_x() * MR_K_BLOCK_THREADS + thread_id());
    const bool live = column < (int)a.out.stride;
    const int first = live ? column : 0, from = block_y() * a.in_stride + first;
    float x[8];
    swiglu_octet(a.gate + from, a.up + from, a.width - first, x);
    store_activations(a.out, block_y() * a.out.stride + first, x, live);
}

// silu(gate) * up in prefill, as x16. A thread takes an octet of a row.
MR_KERNEL(swiglu_prefill, MR_K_BLOCK_THREADS, 4, mr_k_swiglu_prefill) {
    const uint32_t octets = a.stride / 8, at = block_x() * MR_K_BLOCK_THREADS + thread_id();
    const size_t row = at / octets, column = at % octets * 8;
    if (row >= a.rows)
        return;
    float x[8];
    swiglu_octet(a.gate + row * a.in_stride + column, a.up + row * a.in_stride + column, 8, x);
    store_x16(a.hidden + row * a.stride + column, x);
}

// R += v, or with `projects` R -= (R . v) v. A block takes one stream of one row.
MR_KERNEL(control_vector, THREADS, 2, mr_k_control_vector) {
    float *stream = a.streams + (size_t)block_x() * a.stride;
    const float scale = a.projects ? -row_dot(stream, a.vector, a.stride) : 1;
    MR_NO_UNROLL
    for (int first = 8 * thread_id(); first < (int)a.stride; first += 8 * THREADS) {
        float x[8], vector[8];
        load_floats(stream + first, x);
        load_floats(a.vector + first, vector);
        MR_UNROLL
        for (int i = 0; i < 8; i++)
            x[i] = fma_f32(scale, vector[i], x[i]);
        store_floats(stream + first, x);
    }
}
