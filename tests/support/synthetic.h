/* Models of any shape that exist only in memory, for tests of single operations.
 *
 * The gain of a matrix is the size of its outputs for inputs of size 1. A new model has BF16 matrices whose
 * gains keep every activation near 1; a test replaces those that it is about. */
#ifndef MR_TESTS_SUPPORT_SYNTHETIC_H
#define MR_TESTS_SUPPORT_SYNTHETIC_H

#include "support/random.h"

typedef struct synthetic {
    mr_weights weights;
    uint64_t seed;
    struct synthetic_memory *memory;
} synthetic;

/* All layers attend, or none. They start with the same weights, as do the experts of a layer. */
synthetic synthetic_new(mr_dims dims, bool attends);
/* Also releases whatever the calls below have made. */
void synthetic_free(synthetic *model);

/* `count` values within a quarter of `mean`. */
float *synthetic_vector(synthetic *model, size_t count, float mean);
/* In BF16. */
mr_matrix synthetic_floats(synthetic *model, float gain, uint32_t rows, uint32_t cols);
/* Gives a matrix random blocks of another type, and returns its gain. */
float synthetic_retype(synthetic *model, mr_matrix *matrix, mr_type type, random_scales scales);
/* The same for one part of the routed experts, each of which gets blocks of its own. */
void synthetic_retype_experts(synthetic *model, mr_moe *moe, int part, mr_type type, random_scales scales);
/* Hyper-connection weights whose normalised residual streams have the size `norm`. The sublayer's input u has
 * about a quarter of that. */
mr_hc synthetic_hc(synthetic *model, float norm);

#endif
