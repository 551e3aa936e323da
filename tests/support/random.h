/* Repeatable random numbers, activations and weights. `seed` is any number, and advances. */
#ifndef MR_TESTS_SUPPORT_RANDOM_H
#define MR_TESTS_SUPPORT_RANDOM_H

#include "backend/weights.h"

uint64_t random_bits(uint64_t *seed);
/* Bell-shaped, with mean 0 and standard deviation 1. */
float random_normal(uint64_t *seed);
/* `count` of those, times `spread`, in memory to free. */
float *random_floats(size_t count, float spread, uint64_t *seed);

/* The scales of blocks, or the values themselves for the float types. All come with either sign. */
typedef enum random_scales {
    SCALES_ORDINARY,  /* around 2^-7 */
    SCALES_ZERO,      /* half of them are +0 or -0, the others ordinary */
    SCALES_SUBNORMAL, /* as f16 */
    SCALES_EXTREME,   /* up to the largest f16, which is frequent */
    SCALE_KINDS,
} random_scales;

/* Fills `values` values of `type` with random codes and such scales. */
void random_blocks(mr_type type, random_scales scales, size_t values, void *blocks, uint64_t *seed);
/* The same, but leaves the codes as they are. */
void random_block_scales(mr_type type, random_scales scales, size_t values, void *blocks, uint64_t *seed);
/* A matrix of random blocks, with not a byte to spare. Release it with random_matrix_free. */
mr_matrix random_matrix(mr_type type, random_scales scales, uint32_t rows, uint32_t cols, uint64_t *seed);
void random_matrix_free(mr_matrix *matrix);

#endif
