/* The vision encoder as back ends see it: a vision transformer (ViT) over a picture's patches of 16 x 16
 * pixels. A merger turns each 2 x 2 patches into one token of the language model. LN is LayerNorm.
 *
 *   x = patch . pixels + position                         [patches][hidden_size]
 *   in each layer:  x += out . Attention(qkv . LN(x))     over all patches, with 2D RoPE
 *                   x += down . gelu_tanh(up . LN(x))
 *   token = merge_out . gelu_erf(merge_in . LN(x) of its four patches)     [tokens][output_size]
 */
#ifndef MR_BACKEND_VISION_H
#define MR_BACKEND_VISION_H

#include "backend/weights.h"

enum {
    MR_PATCH_SIDE = 16,
    MR_PATCH_VALUES = 3 * MR_PATCH_SIDE * MR_PATCH_SIDE,
    MR_TOKEN_SIDE = 2 * MR_PATCH_SIDE,
    MR_TOKEN_PATCHES = 4,
    MR_MAX_VISION_HEAD = 80,
};

typedef struct mr_affine {
    mr_matrix matrix; /* without a file if it lies in RAM */
    const float *bias;
} mr_affine;

typedef struct mr_layer_norm {
    const float *scale, *bias;
} mr_layer_norm;

typedef struct mr_vision_layer {
    mr_layer_norm attention_norm, mlp_norm;
    mr_affine qkv, out, up, down;
} mr_vision_layer;

/* The comments give the values of Qwen3.8-Flash-Next. */
typedef struct mr_vision {
    uint32_t layer_count, hidden_size, mlp_size; /* 27, 1152, 4304; the hidden size is a multiple of 16 */
    uint32_t heads, head;                        /* 16, 72: a multiple of 8 */
    uint32_t output_size;                        /* 2560 */
    uint32_t table_side;                         /* 48 */
    float epsilon;
    const float *positions; /* [table_side][table_side][hidden_size] */
    mr_affine patch;
    mr_vision_layer *layers;
    mr_layer_norm merge_norm;
    mr_affine merge_in, merge_out;
} mr_vision;

/* One picture on its way through the encoder, which may take several calls of a back end. Patches are
 * numbered token by token, and both row by row. */
typedef struct mr_encoding {
    const mr_vision *vision;
    uint32_t rows, columns; /* of tokens */
    const uint8_t *rgb;
    float *vectors; /* the result: [rows * columns][output_size] */
    bool done;
    /* The back end's own, from zeros. */
    uint32_t step, progress;
    void *memory; /* from mr_pages_alloc */
    size_t memory_bytes;
} mr_encoding;

static inline uint32_t mr_encoding_patches(const mr_encoding *e) {
    return MR_TOKEN_PATCHES * e->rows * e->columns;
}

static inline uint32_t mr_patch_row(const mr_encoding *e, uint32_t patch) {
    return patch / MR_TOKEN_PATCHES / e->columns * 2 + patch / 2 % 2;
}

static inline uint32_t mr_patch_column(const mr_encoding *e, uint32_t patch) {
    return patch / MR_TOKEN_PATCHES % e->columns * 2 + patch % 2;
}

/* Writes a patch's MR_PATCH_VALUES inputs, and the `hidden_size` values of its position. */
void mr_encoding_read_patch(const mr_encoding *e, uint32_t patch, float *pixels, float *position);

/* 2D RoPE rotates values j and j + head / 2 of a query or key together: the first head / 4 pairs by the
 * patch's row, and the others by its column. This is the size of its table, [row or column][head / 4][cos,
 * sin]. */
static inline size_t mr_vision_rope_floats(const mr_vision *vision, uint32_t longer_side) {
    return (size_t)longer_side * vision->head;
}
void mr_encoding_make_rope(const mr_encoding *e, float *table);

/* Gives the back end `bytes` of zeros, unless it has them. */
moraine_status mr_encoding_reserve(mr_encoding *e, size_t bytes, moraine_error *error);
/* Frees those, whether or not it is done. */
void mr_encoding_end(mr_encoding *e);

#endif
