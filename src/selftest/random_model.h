/* Small models of random weights, the same on every machine, whose activations all stay near 1. */
#ifndef MR_SELFTEST_RANDOM_MODEL_H
#define MR_SELFTEST_RANDOM_MODEL_H

#include "backend/vision.h"

typedef enum mr_specimen_kind {
    MR_SPECIMEN_HEADS,   /* one attention layer, with as many heads in a group as the real model has */
    MR_SPECIMEN_LAYERS,  /* a layer of each kind, and a draft layer */
    MR_SPECIMEN_EXPERTS, /* a layer for each type of expert that has kernels of its own, and two for the rest
                          */
    MR_SPECIMEN_QWEN35MOE, /* these two are as MR_SPECIMEN_LAYERS, with control vectors */
    MR_SPECIMEN_QWEN35,    /* and this one with a vision encoder */
    MR_SPECIMEN_KINDS,
} mr_specimen_kind;

enum { MR_SPECIMEN_MOST_LAYERS = 16 };

/* It points into itself, so it must stay where it is. */
typedef struct mr_specimen {
    mr_weights weights;
    mr_layer layers[MR_SPECIMEN_MOST_LAYERS];
    mr_vision vision; /* all zeros without one */
    mr_vision_layer vision_layer;
    uint8_t *memory;
    mr_file file; /* of that memory */
} mr_specimen;

/* Free the specimen after a failure too. */
moraine_status mr_specimen_make(mr_specimen *specimen, mr_specimen_kind kind, moraine_error *error);
void mr_specimen_free(mr_specimen *specimen);

/* Fills `values` with numbers that depend on `seed` alone, of mean 0 and root mean square 1. */
void mr_specimen_noise(uint64_t seed, size_t count, float *values);

#endif
