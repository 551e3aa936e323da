/* The arguments of the kernels in vision.cu, in the manner of args.h. */
#ifndef MR_KERNELS_VISION_ARGS_H
#define MR_KERNELS_VISION_ARGS_H

#include "args.h"

enum {
    MR_K_VISION_THREADS = 256,
    MR_K_VISION_HEAD = 80,     /* heads are padded with zeros to this */
    MR_K_VISION_QUERIES = 128, /* of a block */
    MR_K_VISION_SHARED = 32768,
};

/* x += y + bias, if y is set. Then, if `normed` is set, it gets LayerNorm(x) as x16. */
typedef struct mr_k_vision_add {
    MR_PTR(float) x;       /* [rows][width] */
    MR_PTR(const float) y; /* [rows][padded width] */
    MR_PTR(const float) bias;
    MR_PTR(const float) norm_scale;
    MR_PTR(const float) norm_bias;
    MR_PTR(uint16_t) normed;
    uint32_t rows, width, normed_stride;
    float epsilon;
} mr_k_vision_add;

/* out = gelu(y + bias). Both have padded rows. */
typedef struct mr_k_vision_gelu {
    MR_PTR(const float) y;
    MR_PTR(const float) bias;
    MR_PTR(uint16_t) out;
    uint32_t width;
    uint32_t exact; /* by erf, not tanh */
} mr_k_vision_gelu;

typedef struct mr_k_vision_attention {
    MR_PTR(const float) y; /* [patches][padded 3 * heads * head]: queries, keys and values */
    MR_PTR(const float) bias;
    MR_PTR(const float) rope;
    MR_PTR(uint16_t) parts;    /* the same after RoPE, in f16: [3][heads][patches][MR_K_VISION_HEAD] */
    MR_PTR(uint16_t) out;      /* x16 [patches][padded heads * head]; the padding is left alone */
    uint32_t patches, columns; /* `columns` counts tokens, of 2 x 2 patches */
    uint32_t heads, head;
    uint32_t first_query; /* of a launch of vision_attention */
} mr_k_vision_attention;

#endif
