/* Repeatable random numbers for the simulations. */
#ifndef MR_TESTS_EXPERTS_DICE_H
#define MR_TESTS_EXPERTS_DICE_H

#include "base/hash.h"

#include <math.h>

typedef struct dice {
    uint64_t seed, throws;
} dice;

/* Above 0 and below 1. */
static inline double uniform(dice *d) {
    return ((double)(mr_random_at(d->seed, d->throws++) >> 12) + 0.5) * 0x1p-52;
}

static inline uint32_t below(dice *d, uint32_t limit) {
    return (uint32_t)(uniform(d) * limit);
}

static inline double log_normal(dice *d, double sigma) {
    double radius = sqrt(-2 * log(uniform(d)));
    return exp(sigma * radius * cos(2 * M_PI * uniform(d)));
}

#endif
