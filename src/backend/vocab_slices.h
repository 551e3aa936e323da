/* The vocabulary as at most 64 equal slices of consecutive token ids, so that a set of slices is one word. A
 * draft pass skips the output head's rows of such a set. */
#ifndef MR_BACKEND_VOCAB_SLICES_H
#define MR_BACKEND_VOCAB_SLICES_H

#include "base/numbers.h"

#include <stdbool.h>

enum {
    MR_VOCAB_SLICES = 64,
    MR_SLICE_ALIGNMENT = 64, /* tokens: a multiple of the kernels' tiles and the sampler's blocks */
};

typedef uint64_t mr_slice_set; /* bit i stands for slice i */

static inline uint32_t mr_slice_tokens(uint32_t vocabulary) {
    return (uint32_t)mr_round_up(mr_divide_up(vocabulary, MR_VOCAB_SLICES), MR_SLICE_ALIGNMENT);
}

static inline bool mr_slices_contain(mr_slice_set set, uint32_t vocabulary, uint32_t token) {
    return set && set >> token / mr_slice_tokens(vocabulary) & 1;
}

typedef struct mr_token_range {
    uint32_t first, end;
} mr_token_range;

/* Advances `range`, which starts as zeros, to the next run of tokens outside `skipped`. False after the
 * last. */
static inline bool mr_slices_next_range(mr_slice_set skipped, uint32_t vocabulary, mr_token_range *range) {
    const uint32_t step = mr_slice_tokens(vocabulary);
    uint32_t at = range->end;
    while (at < vocabulary && mr_slices_contain(skipped, vocabulary, at))
        at += step;
    range->first = at;
    while (at < vocabulary && !mr_slices_contain(skipped, vocabulary, at))
        at += step;
    range->end = MR_MIN(at, vocabulary);
    return range->first < vocabulary;
}

#endif
