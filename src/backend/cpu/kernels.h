/* The inner loops of the CPU back end, as a table. It is filled with plain C, and each instruction set then
 * overwrites what it does better. Kernels run on the calling thread. */
#ifndef MR_BACKEND_CPU_KERNELS_H
#define MR_BACKEND_CPU_KERNELS_H

#include "backend/cpu/cpu.h"

#include <math.h>

#define MR_LARGEST_F16 65504.0f

/* Before a short loop over registers. */
#define MR_UNROLL _Pragma("GCC unroll 16")

static inline float mr_sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

/* How a weight type's matmul wants its input activations. The int8 formats have a scale for every 16 values,
 * and differ in the order of those values: see simd/unpack.h. */
typedef enum mr_input_format {
    MR_INPUT_F32,
    MR_INPUT_Q8_QUADS,
    MR_INPUT_Q8_PLANES,
    MR_INPUT_FORMATS
} mr_input_format;

enum {
    MR_CACHE_LINE = 64,       /* the alignment of packed inputs, scratch and DeltaNet states */
    MR_PANEL_ROWS = 16,       /* weight rows that are unpacked together when there are many inputs */
    MR_PREFETCH_BYTES = 3072, /* how far kernels read ahead in the weights */
    MR_FAR_BYTES = 2 * MR_CACHE_LINE,
    MR_SMALL_PAGE = 4096,
    MR_QUERY_TILE = 3, /* query heads that share one pass over keys and values */
};

/* A multiple of MR_CACHE_LINE. */
static inline size_t mr_input_bytes(mr_input_format format, uint32_t cols) {
    return format == MR_INPUT_F32 ? mr_round_up(cols * sizeof(float), MR_CACHE_LINE)
                                  : mr_round_up(cols, 256) * 3 / 2;
}

static inline size_t mr_max_input_bytes(uint32_t cols) {
    return MR_MAX(mr_input_bytes(MR_INPUT_F32, cols), mr_input_bytes(MR_INPUT_Q8_QUADS, cols));
}

static inline size_t mr_matmul_scratch_bytes(uint32_t cols) {
    return MR_PANEL_ROWS * mr_max_input_bytes(cols);
}

/* out[i * out_stride + r] = (row r of the weights) . (input i). At every level, the bits of a result depend
 * on that row and that input alone. */
typedef struct mr_matmul {
    mr_matrix weights;
    const void *inputs; /* in the input format of the weights' type */
    size_t input_bytes; /* from one input to the next */
    uint32_t count;
    float *out;
    size_t out_stride;
    void *scratch; /* mr_matmul_scratch_bytes */
    bool long_run; /* the thread will go on to read what follows the weights */
    /* If set, weights that the thread will read later. The matmul of a block format prefetches as many bytes
     * from there as it reads, and nothing else. */
    const uint8_t *ahead;
} mr_matmul;

/* Reads ahead in a long run, for the MR_FAR_BYTES at `at`. It takes a line from each of two pages, because
 * the processor follows each page with a stream of its own, and one stream alone does not fill a core's share
 * of memory. */
static inline void mr_prefetch_far(const uint8_t *at) {
    const uintptr_t ahead = (uintptr_t)at + 10240;
    const uint8_t *line = at + (((ahead & ~(uintptr_t)0x1fff) | (ahead >> 1 & 0xfc0)) - (uintptr_t)at);
    __builtin_prefetch(line, 0, 2);
    __builtin_prefetch(line + MR_SMALL_PAGE, 0, 2);
}

static inline const void *mr_matmul_input(const mr_matmul *matmul, uint32_t input) {
    return (const char *)matmul->inputs + input * matmul->input_bytes;
}

/* Rows `first` onward of `matrix`, at most `rows` of them. */
static inline mr_matrix mr_matrix_slice(mr_matrix matrix, uint32_t first, uint32_t rows) {
    matrix.data += first * matrix.row_bytes;
    matrix.rows = MR_MIN(rows, matrix.rows - first);
    return matrix;
}

/* Multiplies the results of a finished matmul. */
static inline void mr_matmul_scale(const mr_matmul *matmul, float scale) {
    for (size_t input = 0; scale != 1 && input < matmul->count; input++)
        for (size_t row = 0; row < matmul->weights.rows; row++)
            matmul->out[input * matmul->out_stride + row] *= scale;
}

/* One token of one DeltaNet head. Vectors have MR_DELTA_HEAD values. */
typedef struct mr_delta_step {
    const float *q, *k, *v;
    float decay, beta;
    float *out;
} mr_delta_step;

/* How a cached key or value is stored. */
typedef enum mr_cpu_kv_type { MR_CPU_KV_F32, MR_CPU_KV_F16, MR_CPU_KV_INT8, MR_CPU_KV_TYPES } mr_cpu_kv_type;

enum { MR_HEAD_GROUP = 64 };

/* Value i is codes[i] times the f16 scales[i / MR_HEAD_GROUP]. */
typedef struct mr_int8_head {
    int8_t codes[MR_HEAD];
    uint16_t scales[MR_HEAD / MR_HEAD_GROUP];
} mr_int8_head;

static inline size_t mr_head_bytes(mr_cpu_kv_type type) {
    return type == MR_CPU_KV_INT8 ? sizeof(mr_int8_head) : (size_t)MR_HEAD * (type == MR_CPU_KV_F16 ? 2 : 4);
}

static inline mr_cpu_kv_type mr_cpu_kv_type_for(mr_cpu_level level, moraine_kv kv) {
    return kv == MORAINE_KV_INT8 ? MR_CPU_KV_INT8 : level == MR_CPU_REFERENCE ? MR_CPU_KV_F32 : MR_CPU_KV_F16;
}

/* Attention on one type of KV cache, for MR_QUERY_TILE query heads h at once. */
typedef struct mr_kv_kernels {
    /* Values too large for the type are clamped. A NaN stays. */
    void (*store)(const float *head, void *cached);
    /* scores[h * stride + t] = queries[h] . keys[t], whatever the other keys are */
    void (*score)(const float *const *queries, const void *const *keys, uint32_t count, float *scores,
                  size_t stride);
    /* out[h] += the sum over t of weights[h * stride + t] * values[t] */
    void (*weighted_sum)(const float *weights, size_t stride, const void *const *values, uint32_t count,
                         float (*out)[MR_HEAD]);
} mr_kv_kernels;

/* Defines score_NAME and weighted_sum_NAME from a file's `score` and `weighted_sum`, which take the type
 * first. */
#define MR_KV_KERNELS(name, type)                                                                            \
    static void score_##name(const float *const *queries, const void *const *keys, uint32_t count,           \
                             float *scores, size_t stride) {                                                 \
        score(type, queries, keys, count, scores, stride);                                                   \
    }                                                                                                        \
    static void weighted_sum_##name(const float *weights, size_t stride, const void *const *values,          \
                                    uint32_t count, float(*out)[MR_HEAD]) {                                  \
        weighted_sum(type, weights, stride, values, count, out);                                             \
    }

typedef struct mr_cpu_kernels {
    mr_input_format input_format[MR_TYPE_LIMIT];
    void (*matmul[MR_TYPE_LIMIT])(const mr_matmul *matmul);
    void (*pack[MR_INPUT_FORMATS])(const float *x, uint32_t cols, void *packed);

    float (*dot)(const float *a, const float *b, size_t count);
    /* out = sigmoid(gate) * x, which is silu(x) if both are the same. `out` may be either. */
    void (*gate)(const float *gate, const float *x, size_t count, float *out);
    /* x = exp(x - shift), for x up to `shift` */
    void (*exponentiate)(float *x, float shift, size_t count);
    /* Advances a head's MR_DELTA_HEAD^2 values, which start as zeros and are in the kernel's own order. */
    void (*delta)(float *state, const mr_delta_step *step);

    mr_kv_kernels kv[MR_CPU_KV_TYPES];
} mr_cpu_kernels;

/* gate = silu(gate) * up */
static inline void mr_swiglu(const mr_cpu_kernels *kernels, float *restrict gate, const float *restrict up,
                             size_t count) {
    kernels->gate(gate, gate, count, gate);
    for (size_t i = 0; i < count; i++)
        gate[i] *= up[i];
}

/* Refuses a level that this processor lacks. */
moraine_status mr_cpu_kernels_init(mr_cpu_kernels *kernels, mr_cpu_level level, moraine_error *error);

void mr_cpu_kernels_reference(mr_cpu_kernels *kernels);
void mr_cpu_kernels_avx2(mr_cpu_kernels *kernels);
void mr_cpu_kernels_avx512(mr_cpu_kernels *kernels);
void mr_cpu_kernels_vbmi(mr_cpu_kernels *kernels);

#endif
