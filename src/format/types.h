/* The number formats of GGUF tensors. Plain enough for GPU kernels to include. */
#ifndef MR_FORMAT_TYPES_H
#define MR_FORMAT_TYPES_H

/* X(name, id in the file, values in a block, bytes in a block) */
// clang-format off
#define MR_FLOAT_TYPES(X) X(F32, 0, 1, 4) X(F16, 1, 1, 2) X(BF16, 30, 1, 2)
#define MR_BLOCK_TYPES(X) \
    X(Q2_0, 42, 64, 18)    X(Q4_0, 2, 32, 18)      X(Q4_1, 3, 32, 20)     X(Q5_0, 6, 32, 22) \
    X(Q5_1, 7, 32, 24)     X(Q8_0, 8, 32, 34)      X(IQ4_NL, 20, 32, 18)  X(IQ4_XS, 23, 256, 136) \
    X(Q2_K, 10, 256, 84)   X(Q3_K, 11, 256, 110)   X(Q4_K, 12, 256, 144)  X(Q5_K, 13, 256, 176) \
    X(Q6_K, 14, 256, 210)  X(IQ2_XXS, 16, 256, 66) X(IQ2_XS, 17, 256, 74) X(IQ2_S, 22, 256, 82) \
    X(IQ3_XXS, 18, 256, 98) X(IQ3_S, 21, 256, 110) X(IQ1_S, 19, 256, 50)  X(IQ1_M, 29, 256, 56) \
    X(MXFP4, 39, 32, 17)   X(NVFP4, 40, 64, 36)
/* For the n-gram table alone: no kernel multiplies by these. */
#define MR_TABLE_TYPES(X) X(F8_E4M3, 43, 1, 1)
// clang-format on
#define MR_TYPES(X) MR_FLOAT_TYPES(X) MR_BLOCK_TYPES(X)

typedef enum mr_type {
#define MR_TYPE_ID(name, id, values, bytes) MR_##name = (id),
    MR_TYPES(MR_TYPE_ID) MR_TABLE_TYPES(MR_TYPE_ID)
#undef MR_TYPE_ID
} mr_type;

enum { MR_TYPE_LIMIT = 44 }; /* above every id */

#endif
