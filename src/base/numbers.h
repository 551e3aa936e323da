/* Small arithmetic that every folder needs. */
#ifndef MR_BASE_NUMBERS_H
#define MR_BASE_NUMBERS_H

#include <stdint.h>

#define MR_MIB ((uint64_t)1 << 20)
#define MR_GIB ((uint64_t)1 << 30)
#define MR_COUNT(array) (sizeof(array) / sizeof((array)[0]))
/* These two evaluate their arguments twice. */
#define MR_MIN(a, b) ((a) < (b) ? (a) : (b))
#define MR_MAX(a, b) ((a) > (b) ? (a) : (b))

static inline uint64_t mr_divide_up(uint64_t value, uint64_t step) {
    return (value + step - 1) / step;
}

static inline uint64_t mr_round_up(uint64_t value, uint64_t step) {
    return mr_divide_up(value, step) * step;
}

#endif
