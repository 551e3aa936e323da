/* The arguments of the quantised GEMMs of prefill (mmq.h), in the manner of args.h. */
#ifndef MR_KERNELS_MMQ_ARGS_H
#define MR_KERNELS_MMQ_ARGS_H

#include "args.h"

enum {
    MR_K_MMQ_THREADS = 128,
    MR_K_MMQ_ROWS = 128,                        /* of weights, for a block */
    MR_K_MMQ_TOKENS = 96,                       /* at most, for a block, except */
    MR_K_MMQ_MOST_TOKENS = 128,                 /* on the targets of dequant_gemm.h and dot_gemm.h */
    MR_K_MMQ_THIN_TOKENS = 32,                  /* in the kernels that trade them for more blocks at a time */
    MR_K_MMQ_STEP = 64,                         /* columns */
    MR_K_MMQ_HIDDEN_PITCH = MR_K_MMQ_ROWS + 16, /* floats of a token, where gate meets up in shared memory */
};

/* Shared memory in dequant_gemm.h: the bytes of a token in a stage, and of the warps' scratch. AMD's wide
 * tiles of experts have only a stage of half steps, of a fixed size. */
enum {
    MR_K_DEQUANT_CUDA_PITCH = 304,
    MR_K_DEQUANT_HIP_PITCH = 144,
    MR_K_DEQUANT_SCRATCH = 5120,
    MR_K_DEQUANT_HALF_PITCH = 80,
};

/* The steps that a block of so many tokens takes between two barriers. */
#define MR_K_MMQ_STEPS(tokens) ((tokens) > MR_K_MMQ_THIN_TOKENS ? 1 : MR_K_CHUNK / MR_K_MMQ_STEP)

/* MR_K_MMQ_STEP values of a row, as two groups of int8. Activations are [stride / MR_K_MMQ_STEP][rows] of
 * these. Their size spreads eight rows over all banks of shared memory. */
typedef struct mr_k_line {
    int8_t codes[MR_K_MMQ_STEP];
    float scales[2];
    /* Of activations, each group's sum. Of weights, its offset or the scale of its second half. */
    float extra[2];
} mr_k_line;

/* Floats cannot be multiplied in int8, and nor can Q2_K, which has an offset for each half of a group. */
#define MR_K_TAKES_INT8(type) ((type) != MR_F32 && (type) != MR_F16 && (type) != MR_BF16 && (type) != MR_Q2_K)

/* Those take x16 activations, [rows][stride], as do all in dequant_gemm.h. Others take lines. A line for the
 * experts' Q2_0 has one scale, as their blocks do, which is divided by -64; and its column 16 s + 4 b + j is
 * at 16 j + 4 s + b. */
enum { MR_K_X16, MR_K_INT8, MR_K_INT8_FOR_Q2_0 };

typedef struct mr_k_mmq_rows {
    MR_PTR(uint8_t) data;
    uint32_t form;
    uint32_t row_bytes, step_bytes; /* from a line, or from 32 x16 values, to the next */
} mr_k_mmq_rows;

/* The distance in shared memory of the chunks of packed tiles, and of rows. Both avoid bank conflicts. A row
 * may start anywhere in 16 bytes, and so may a chunk of an odd size in it. It is read one word past. */
#define MR_K_PACKED_PITCH(bytes) (((bytes) + 63) / 128 * 128 + 64)
#define MR_K_PLAIN_PITCH(bytes) (((bytes) + ((bytes) % 16 ? 34 : 19) + 15) / 16 * 16 | 16)

typedef struct mr_k_mmq_weights {
    mr_k_matrix matrix;
    /* Of MR_K_CHUNK columns of a row, or of a packed tile: their size, and their distance in shared memory.
     */
    uint16_t chunk_bytes, pitch;
} mr_k_mmq_weights;

/* Whether the usual types have loops of their own. The portable kernels do without. */
#define MR_K_TUNED 1

/* ---- mmq.cu ---- */

typedef struct mr_k_quantize {
    MR_PTR(const uint16_t) x16;
    mr_k_mmq_rows out;
    uint32_t rows, stride;
} mr_k_quantize;

typedef struct mr_k_mmq {
    mr_k_mmq_weights parts[MR_K_MATRICES];
    uint32_t ends[MR_K_MATRICES];    /* of each part's blocks of rows */
    uint32_t columns[MR_K_MATRICES]; /* of the output */
    mr_k_mmq_rows lines, x16;
    MR_PTR(float) out; /* [slices][rows][out_stride] */
    uint32_t rows, out_stride;
    uint32_t tokens, block_tokens; /* of this launch */
    uint32_t band_tokens;          /* or 0 with split-K */
    uint32_t depth;                /* of a split-K slice: whole chunks */
} mr_k_mmq;

/* ---- expert_gemm.cu ---- */

enum {
    MR_K_EXPERT_TILES = 480, /* fit a kernel's parameters */
    MR_K_SCALED_TILES = 384, /* fit them together with their experts' indices */
};

/* A tile of the grouped GEMM: some of one expert's slots. */
typedef struct mr_k_expert_tile {
    uint32_t expert; /* offset from `base`, in units of 256 bytes */
    uint32_t slots;  /* first * 256 + count */
} mr_k_expert_tile;

/* For gate and up if `slot_rows` is set, and else for down. */
typedef struct mr_k_expert_gemm {
    MR_PTR(const uint8_t) base;
    MR_PTR(const uint32_t) slot_rows;
    MR_PTR(const float) scales; /* if set, mr_moe's */
    /* Gate and up, or down twice. `data` is an offset in the expert, and both have the same pitch. */
    mr_k_mmq_weights parts[2];
    /* Down writes bf16 [slots][stride], because massive activations overflow f16. */
    mr_k_mmq_rows in, out;
    uint32_t block_tokens;
    union {
        mr_k_expert_tile tiles[MR_K_EXPERT_TILES];
        struct {
            mr_k_expert_tile tiles[MR_K_SCALED_TILES];
            uint32_t indices[MR_K_SCALED_TILES / 2]; /* 16 bits each */
        } scaled;
    };
} mr_k_expert_gemm;

#endif
