/* The arguments of expert_matvec.cu, and the sizes that the host must know. args.h has the conventions. */
#ifndef MR_KERNELS_EXPERT_ARGS_H
#define MR_KERNELS_EXPERT_ARGS_H

#include "args.h"
#include "format/types.h"

enum {
    MR_K_EXPERTS_THREADS = 128,
    MR_K_EXPERT_BATCH = 4, /* the most picks of an expert that share the unpacking of its weights */
    /* A block's shared memory has a codebook, two panels of weights, a batch of inputs, and a barrier. */
    MR_K_EXPERT_BARRIER = 16,
};

/* Each of these takes the type that a kernel is made for, or -1 for the general kernel. */

/* Of shared memory, for the tables of codebooks.h. */
#define MR_K_CODEBOOK_BYTES(type)                                                                            \
    ((type) == MR_IQ2_S     ? 5120                                                                           \
     : (type) == MR_IQ3_S   ? 3072                                                                           \
     : (type) == MR_IQ2_XS  ? 2560                                                                           \
     : (type) == MR_IQ2_XXS ? 2048                                                                           \
     : (type) == MR_IQ3_XXS ? 1536                                                                           \
                            : 0)
/* The groups in a span, which is what a lane takes of a row at a time: two if they have few bytes. */
#define MR_K_SPAN_GROUPS(type) ((type) == MR_Q2_0 || MR_K_CODEBOOK_BYTES(type) > 0 ? 2 : 1)
/* Of shared memory, for a span of one input: its codes, then its groups' scales. */
#define MR_K_SPAN_INPUT_BYTES(type) (MR_K_SPAN_GROUPS(type) * MR_K_GROUP + 16)
/* The rows in each of a block's two panels. */
#define MR_K_PANEL_ROWS(type, down) (MR_K_SPAN_GROUPS(type) * ((down) ? 32 : 8))

typedef struct mr_k_expert_part {
    uint32_t offset, row_bytes, type;
} mr_k_expert_part;

typedef struct mr_k_experts {
    MR_PTR(const mr_k_job) jobs;
    MR_PTR(const float) scales; /* if set, mr_moe's */
    uint32_t rows, cols;
    uint32_t panel_bytes, input_bytes; /* of shared memory, for each panel and each pick */
    uint32_t batch;            /* picks whose inputs fit in shared memory; at most MR_K_EXPERT_BATCH */
    mr_k_expert_part parts[2]; /* gate and up, or down */
    mr_k_activations in;
    uint32_t hidden_stride;
    MR_PTR(float) hidden;           /* [picks][hidden_stride]: silu(gate) * up */
    MR_PTR(float) results;          /* [picks][in.stride] */
    MR_PTR(uint8_t *const) keep_at; /* if set, the layer's entry in mr_k_pass_params */
} mr_k_experts;

#endif
