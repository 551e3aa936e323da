/* The arguments of top_logits.cu's kernels, in the manner of args.h. */
#ifndef MR_KERNELS_LOGITS_ARGS_H
#define MR_KERNELS_LOGITS_ARGS_H

#include "args.h"
#include "backend/top_logits.h"

enum {
    MR_K_TOP_THREADS = 256,
    MR_K_TOP_SLICES = 64, /* at most */
    MR_K_TOP_SHARED = 4 * MR_K_TOP_THREADS + 12 * MR_TOP_LOGITS + 16,
};

/* A row's result, in pinned host memory. It is complete once `posted` has the pass's `end_seq_no`. */
typedef struct mr_k_posted_top {
    uint32_t posted, after_posted[15];
    mr_top_logits top;
    uint32_t after_top[14]; /* each row has its own cache lines */
} mr_k_posted_top;

typedef struct mr_k_top_logits {
    MR_PTR(const float) logits; /* [rows][stride] */
    MR_PTR(float) maxima;       /* [rows][MR_K_TOP_SLICES][MR_K_TOP_THREADS] */
    MR_PTR(mr_k_posted_top) out;
    MR_PTR(const uint32_t) seq_no;
    uint64_t skipped; /* a bit for each slice whose logits are undefined */
    uint32_t stride, tokens, slice_tokens, slices;
} mr_k_top_logits;

#endif
