/* The vision encoder's inputs, which are the same for every back end: patches, their bilinearly interpolated
 * position embeddings, and the RoPE table. */
#include "backend/vision.h"

#include <math.h>

#define ROPE_BASE 10000.0

/* Where a patch falls between two entries of the position table. */
typedef struct interpolation {
    size_t entries[2];
    float weights[2];
} interpolation;

static interpolation locate(uint32_t patch, uint32_t patches, uint32_t side) {
    const double at = (double)patch * (side - 1) / (patches - 1);
    const size_t below = (size_t)at;
    const float rest = (float)(at - (double)below);
    return (interpolation){{below, MR_MIN(below + 1, side - 1)}, {1 - rest, rest}};
}

void mr_encoding_read_patch(const mr_encoding *e, uint32_t patch, float *pixels, float *position) {
    const mr_vision *v = e->vision;
    const uint32_t row = mr_patch_row(e, patch), column = mr_patch_column(e, patch);
    const size_t line = (size_t)3 * MR_TOKEN_SIDE * e->columns;
    const uint8_t *corner = e->rgb + MR_PATCH_SIDE * (row * line + (size_t)3 * column);
    for (size_t channel = 0; channel < 3; channel++)
        for (size_t y = 0; y < MR_PATCH_SIDE; y++)
            for (size_t x = 0; x < MR_PATCH_SIDE; x++)
                *pixels++ = (float)corner[y * line + 3 * x + channel] / 127.5f - 1;

    const interpolation down = locate(row, 2 * e->rows, v->table_side),
                        across = locate(column, 2 * e->columns, v->table_side);
    for (size_t i = 0; i < 4; i++) {
        const float *entry =
            v->positions + (down.entries[i / 2] * v->table_side + across.entries[i % 2]) * v->hidden_size;
        const float weight = down.weights[i / 2] * across.weights[i % 2];
        for (size_t j = 0; j < v->hidden_size; j++)
            position[j] = (i ? position[j] : 0) + weight * entry[j];
    }
}

void mr_encoding_make_rope(const mr_encoding *e, float *table) {
    const uint32_t pairs = e->vision->head / 4;
    for (uint32_t at = 0; at < 2 * MR_MAX(e->rows, e->columns); at++) {
        for (uint32_t j = 0; j < pairs; j++) {
            const double angle = at * pow(ROPE_BASE, -(double)j / pairs);
            *table++ = (float)cos(angle);
            *table++ = (float)sin(angle);
        }
    }
}

moraine_status mr_encoding_reserve(mr_encoding *e, size_t bytes, moraine_error *error) {
    if (!e->memory && !(e->memory = mr_pages_alloc(bytes)))
        return mr_fail_memory(error, "encoding an image");
    e->memory_bytes = bytes;
    return MORAINE_OK;
}

void mr_encoding_end(mr_encoding *e) {
    if (e->memory)
        mr_pages_free(e->memory, e->memory_bytes);
    e->memory = NULL;
}
