/* Small models of random weights, the same on every machine, whose activations all stay near 1. */
#ifndef MR_SELFTEST_RANDOM_MODEL_H
#define MR_SELFTEST_RANDOM_MODEL_H

#include "backend/vision.h"

typedef enum mr_random_model_kind {
    MR_RANDOM_ATTENTION, /* one attention layer, with as many heads in a group as the real model has */
    MR_RANDOM_LAYERS,    /* a layer of each kind, and an MTP layer */
    MR_RANDOM_EXPERTS,   /* a layer for each type of expert that has kernels of its own, and two for the rest
                          */
    MR_RANDOM_QWEN35MOE, /* these two are as MR_RANDOM_LAYERS, with control vectors */
    MR_RANDOM_QWEN35,    /* and this one with a vision encoder */
    MR_RANDOM_KINDS,
} mr_random_model_kind;

enum { MR_RANDOM_MAX_LAYERS = 16 };

/* It points into itself, so it must stay where it is. */
typedef struct mr_random_model {
    mr_weights weights;
    mr_layer layers[MR_RANDOM_MAX_LAYERS];
    mr_vision vision; /* all zeros without one */
    mr_vision_layer vision_layer;
    uint8_t *memory;
    mr_file file; /* of that memory */
} mr_random_model;

/* Free the model after a failure too. */
moraine_status mr_random_model_make(mr_random_model *model, mr_random_model_kind kind, moraine_error *error);
void mr_random_model_free(mr_random_model *model);

/* Fills `values` with numbers that depend on `seed` alone, of mean 0 and root mean square 1. */
void mr_random_noise(uint64_t seed, size_t count, float *values);

#endif
