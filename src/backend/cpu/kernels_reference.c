/* The kernels in plain C and f32. They run on any processor, and the others are tested against them. */
#include "backend/cpu/kernels.h"

#include <math.h>
#include <string.h>

/* Four partial sums, which the compiler keeps in one register where it can. */
typedef float sums __attribute__((vector_size(4 * sizeof(float))));

enum { TILE_ROWS = 4, TILE_INPUTS = 2 };

static sums load(const float *x) {
    sums four;
    memcpy(&four, x, sizeof four);
    return four;
}

/* Adds up the partial sums and the products that are left over after them. */
static float finish(sums partial, const float *a, const float *b, size_t count) {
    float sum = (partial[0] + partial[1]) + (partial[2] + partial[3]);
    for (size_t i = count / 4 * 4; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

static float dot(const float *a, const float *b, size_t count) {
    sums partial = {0};
    for (size_t i = 0; i + 4 <= count; i += 4)
        partial += load(a + i) * load(b + i);
    return finish(partial, a, b, count);
}

/* Several dot products at once, so that they share their loads. At an edge the last row or input repeats. */
static void matmul_tile(const mr_matmul *matmul, const float *decoded, uint32_t row, uint32_t input) {
    uint32_t cols = matmul->weights.cols;
    uint32_t rows = MR_MIN(TILE_ROWS, matmul->weights.rows - row);
    uint32_t count = MR_MIN(TILE_INPUTS, matmul->count - input);
    const float *w[TILE_ROWS];
    const float *x[TILE_INPUTS];
    for (uint32_t r = 0; r < TILE_ROWS; r++)
        w[r] = decoded + (size_t)MR_MIN(r, rows - 1) * cols;
    for (uint32_t i = 0; i < TILE_INPUTS; i++)
        x[i] = mr_matmul_input(matmul, input + MR_MIN(i, count - 1));

    sums partial[TILE_INPUTS][TILE_ROWS] = {0};
    for (size_t col = 0; col + 4 <= cols; col += 4) {
        MR_UNROLL
        for (uint32_t r = 0; r < TILE_ROWS; r++) {
            MR_UNROLL
            for (uint32_t i = 0; i < TILE_INPUTS; i++)
                partial[i][r] += load(w[r] + col) * load(x[i] + col);
        }
    }
    for (uint32_t i = 0; i < count; i++)
        for (uint32_t r = 0; r < rows; r++)
            matmul->out[(input + i) * matmul->out_stride + row + r] = finish(partial[i][r], w[r], x[i], cols);
}

static void matmul_reference(const mr_matmul *matmul) {
    float *decoded = matmul->scratch;
    for (uint32_t first = 0; first < matmul->weights.rows; first += MR_PANEL_ROWS) {
        mr_matrix panel = mr_matrix_slice(matmul->weights, first, MR_PANEL_ROWS);
        mr_dequantize(panel.type, panel.data, (size_t)panel.rows * panel.cols, decoded);
        for (uint32_t input = 0; input < matmul->count; input += TILE_INPUTS)
            for (uint32_t row = 0; row < panel.rows; row += TILE_ROWS)
                matmul_tile(matmul, decoded + (size_t)row * panel.cols, first + row, input);
    }
}

static void pack_floats(const float *x, uint32_t cols, void *packed) {
    memcpy(packed, x, cols * sizeof *x);
}

static void gate(const float *gates, const float *x, size_t count, float *out) {
    for (size_t i = 0; i < count; i++)
        out[i] = mr_sigmoid(gates[i]) * x[i];
}

static void exponentiate(float *x, float shift, size_t count) {
    for (size_t i = 0; i < count; i++)
        x[i] = expf(x[i] - shift);
}

/* The state is [key][value]. */
static void delta(float *restrict state, const mr_delta_step *step) {
    float change[MR_DELTA_HEAD] = {0};
    float out[MR_DELTA_HEAD] = {0};
    for (size_t i = 0; i < MR_DELTA_HEAD; i++)
        for (size_t j = 0; j < MR_DELTA_HEAD; j++) {
            state[i * MR_DELTA_HEAD + j] *= step->decay;
            change[j] += state[i * MR_DELTA_HEAD + j] * step->k[i];
        }
    for (size_t j = 0; j < MR_DELTA_HEAD; j++)
        change[j] = step->beta * (step->v[j] - change[j]);
    for (size_t i = 0; i < MR_DELTA_HEAD; i++)
        for (size_t j = 0; j < MR_DELTA_HEAD; j++) {
            state[i * MR_DELTA_HEAD + j] += step->k[i] * change[j];
            out[j] += state[i * MR_DELTA_HEAD + j] * step->q[i];
        }
    memcpy(step->out, out, sizeof out);
}

/* ---- The KV cache ---- */

static float clamp(float x, float limit) {
    return x > limit ? limit : x < -limit ? -limit : x;
}

static void store_f32(const float *head, void *cached) {
    memcpy(cached, head, MR_HEAD * sizeof *head);
}

static void store_f16(const float *head, void *cached) {
    for (size_t i = 0; i < MR_HEAD; i++)
        ((uint16_t *)cached)[i] = mr_f32_to_f16(clamp(head[i], MR_LARGEST_F16));
}

/* Codes are rounded against the scale as it is stored. */
static void store_int8(const float *head, void *cached) {
    mr_int8_head *out = cached;
    for (size_t first = 0; first < MR_HEAD; first += MR_HEAD_GROUP) {
        float peak = 0;
        for (size_t i = first; i < first + MR_HEAD_GROUP; i++)
            peak = fabsf(head[i]) > peak || isnan(head[i]) ? fabsf(head[i]) : peak;
        uint16_t half = mr_f32_to_f16(clamp(peak / INT8_MAX, MR_LARGEST_F16));
        float scale = mr_f16_to_f32(half);
        out->scales[first / MR_HEAD_GROUP] = half;
        for (size_t i = first; i < first + MR_HEAD_GROUP; i++)
            out->codes[i] = (int8_t)(scale > 0 ? lrintf(clamp(head[i] / scale, INT8_MAX)) : 0);
    }
}

/* The values of a cached head: itself, or `decoded`. */
static const float *load_head(mr_cpu_kv_type type, const void *cached, float decoded[MR_HEAD]) {
    if (type == MR_CPU_KV_F32)
        return cached;
    if (type == MR_CPU_KV_F16) {
        mr_dequantize(MR_F16, cached, MR_HEAD, decoded);
        return decoded;
    }
    const mr_int8_head *head = cached;
    for (size_t first = 0; first < MR_HEAD; first += MR_HEAD_GROUP) {
        float scale = mr_f16_to_f32(head->scales[first / MR_HEAD_GROUP]);
        for (size_t i = first; i < first + MR_HEAD_GROUP; i++)
            decoded[i] = scale * (float)head->codes[i];
    }
    return decoded;
}

static void score(mr_cpu_kv_type type, const float *const *queries, const void *const *keys, uint32_t count,
                  float *scores, size_t stride) {
    float decoded[MR_HEAD];
    for (uint32_t t = 0; t < count; t++) {
        const float *key = load_head(type, keys[t], decoded);
        for (size_t head = 0; head < MR_QUERY_TILE; head++)
            scores[head * stride + t] = dot(key, queries[head], MR_HEAD);
    }
}

static void weighted_sum(mr_cpu_kv_type type, const float *weights, size_t stride, const void *const *values,
                         uint32_t count, float (*restrict out)[MR_HEAD]) {
    float decoded[MR_HEAD];
    for (uint32_t t = 0; t < count; t++) {
        const float *value = load_head(type, values[t], decoded);
        for (size_t head = 0; head < MR_QUERY_TILE; head++) {
            float weight = weights[head * stride + t];
            for (size_t i = 0; i < MR_HEAD; i++)
                out[head][i] += weight * value[i];
        }
    }
}

MR_KV_KERNELS(f32, MR_CPU_KV_F32)
MR_KV_KERNELS(f16, MR_CPU_KV_F16)
MR_KV_KERNELS(int8, MR_CPU_KV_INT8)

void mr_cpu_kernels_reference(mr_cpu_kernels *kernels) {
    *kernels = (mr_cpu_kernels){.pack[MR_INPUT_F32] = pack_floats,
                                .dot = dot,
                                .gate = gate,
                                .exponentiate = exponentiate,
                                .delta = delta,
                                .kv = {[MR_CPU_KV_F32] = {store_f32, score_f32, weighted_sum_f32},
                                       [MR_CPU_KV_F16] = {store_f16, score_f16, weighted_sum_f16},
                                       [MR_CPU_KV_INT8] = {store_int8, score_int8, weighted_sum_int8}}};
    for (size_t type = 0; type < MR_TYPE_LIMIT; type++) {
        kernels->input_format[type] = MR_INPUT_F32;
        kernels->matmul[type] = matmul_reference;
    }
}
