/* Attention's two matmuls, Q . K and P . V, on a KV cache in f16 or int8. */
#ifndef MR_BACKEND_CPU_SIMD_KV_H
#define MR_BACKEND_CPU_SIMD_KV_H

#include "backend/cpu/simd/floats.h"

_Static_assert(MR_HEAD_GROUP % (STRIP * LANES) == 0, "a strip has one scale");

static void store_f16(const float *head, void *cached) {
    for (size_t i = 0; i < MR_HEAD; i += LANES)
        v_store_f16((uint16_t *)cached + i, v_clamp(v_load_f32(head + i), MR_LARGEST_F16));
}

MR_INLINE vf load_scale(mr_cpu_kv_type type, const void *cached, size_t col) {
    const mr_int8_head *head = cached;
    return type == MR_CPU_KV_INT8 ? v_splat_half(head->scales[col / MR_HEAD_GROUP]) : v_splat_f32(1);
}

MR_INLINE vf load_cached(mr_cpu_kv_type type, const void *cached, size_t col, vf scale) {
    const mr_int8_head *head = cached;
    return type == MR_CPU_KV_INT8 ? v_load_i8(head->codes + col) * scale
                                  : v_load_f16((const uint16_t *)cached + col);
}

/* Selected tokens are scattered, so the processor cannot guess which come next. */
MR_INLINE void prefetch_group(mr_cpu_kv_type type, const void *cached, size_t first) {
    size_t bytes = type == MR_CPU_KV_INT8 ? 1 : 2;
    MR_UNROLL
    for (size_t at = 0; at < MR_HEAD_GROUP * bytes; at += MR_CACHE_LINE)
        prefetch(cached, first * bytes + at);
}

MR_INLINE void score_tile(mr_cpu_kv_type type, const float *const *queries, const void *const *keys,
                          const void *const *later, four_floats *scores) {
    vf sums[MR_QUERY_TILE][FLOAT_TILE_ROWS] = {0};
    for (size_t first = 0; first < MR_HEAD; first += MR_HEAD_GROUP) {
        vf scales[FLOAT_TILE_ROWS];
        MR_UNROLL
        for (size_t r = 0; r < FLOAT_TILE_ROWS; r++) {
            scales[r] = load_scale(type, keys[r], first);
            prefetch_group(type, later[r], first);
        }
        for (size_t col = first; col < first + MR_HEAD_GROUP; col += LANES) {
            MR_UNROLL
            for (size_t r = 0; r < FLOAT_TILE_ROWS; r++) {
                vf key = load_cached(type, keys[r], col, scales[r]);
                MR_UNROLL
                for (size_t head = 0; head < MR_QUERY_TILE; head++)
                    sums[head][r] = v_fma(key, v_load_f32(queries[head] + col), sums[head][r]);
            }
        }
    }
    MR_UNROLL
    for (size_t head = 0; head < MR_QUERY_TILE; head++)
        scores[head] = sum_each(sums[head]);
}

/* At the list's end its last key repeats. */
MR_INLINE void score(mr_cpu_kv_type type, const float *const *queries, const void *const *keys,
                     uint32_t count, float *scores, size_t stride) {
    enum { AHEAD = 2 * FLOAT_TILE_ROWS };
    for (size_t first = 0; first < count; first += FLOAT_TILE_ROWS) {
        const void *tile[FLOAT_TILE_ROWS], *later[FLOAT_TILE_ROWS];
        MR_UNROLL
        for (size_t r = 0; r < FLOAT_TILE_ROWS; r++) {
            tile[r] = keys[MR_MIN(first + r, count - 1)];
            later[r] = keys[MR_MIN(first + r + AHEAD, count - 1)];
        }
        four_floats totals[MR_QUERY_TILE];
        score_tile(type, queries, tile, later, totals);
        for (size_t head = 0; head < MR_QUERY_TILE; head++)
            for (size_t r = 0; r < FLOAT_TILE_ROWS && first + r < count; r++)
                scores[head * stride + first + r] = totals[head][r];
    }
}

MR_INLINE void weighted_sum(mr_cpu_kv_type type, const float *weights, size_t stride,
                            const void *const *values, uint32_t count, float (*out)[MR_HEAD]) {
    for (size_t col = 0; col < MR_HEAD; col += (size_t)STRIP * LANES) {
        vf sums[MR_QUERY_TILE * STRIP];
        MR_UNROLL
        for (size_t i = 0; i < MR_COUNT(sums); i++)
            sums[i] = v_load_f32(out[i / STRIP] + col + i % STRIP * LANES);
        for (size_t t = 0; t < count; t++) {
            vf scale = load_scale(type, values[t], col);
            MR_UNROLL
            for (size_t j = 0; j < STRIP; j++) {
                vf value = load_cached(type, values[t], col + j * LANES, scale);
                MR_UNROLL
                for (size_t head = 0; head < MR_QUERY_TILE; head++)
                    sums[head * STRIP + j] =
                        v_fma(value, v_splat_f32(weights[head * stride + t]), sums[head * STRIP + j]);
            }
        }
        MR_UNROLL
        for (size_t i = 0; i < MR_COUNT(sums); i++)
            v_store_f32(out[i / STRIP] + col + i % STRIP * LANES, sums[i]);
    }
}

MR_KV_KERNELS(f16, MR_CPU_KV_F16)
MR_KV_KERNELS(int8, MR_CPU_KV_INT8)

static void install_kv_kernels(mr_cpu_kernels *kernels) {
    kernels->kv[MR_CPU_KV_F16] = (mr_kv_kernels){store_f16, score_f16, weighted_sum_f16};
    kernels->kv[MR_CPU_KV_INT8].score = score_int8;
    kernels->kv[MR_CPU_KV_INT8].weighted_sum = weighted_sum_int8;
}

#endif
