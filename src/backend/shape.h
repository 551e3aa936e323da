/* The sizes that kernels specialise on. A file with other values is refused by name. */
#ifndef MR_BACKEND_SHAPE_H
#define MR_BACKEND_SHAPE_H

enum {
    MR_HC_STREAMS = 4,      /* residual streams of a model with hyper-connections */
    MR_HEAD = 256,          /* values in an attention head */
    MR_ROPE = 64,           /* of which RoPE rotates the first so many */
    MR_INDEX_HEAD = 128,    /* values in an indexer head */
    MR_INDEX_BLOCK = 4,     /* tokens that share a block key */
    MR_DELTA_HEAD = 128,    /* values in a DeltaNet key or value head */
    MR_CONV_TAPS = 4,       /* of both convolutions */
    MR_NGRAM = 3,           /* tokens in the longest n-gram, and the stride of its convolution */
    MR_DECODE_ROWS = 8,     /* a pass of at most this many rows uses the decode kernels */
    MR_MAX_EXPERTS = 1024,  /* in a layer */
    MR_MAX_USED = 16,       /* experts for a token */
    MR_MAX_HEAD_GROUP = 16, /* query heads of a KV head: they fill one tile of the GPU's attention */
    MR_MAX_INDEX_HEADS = 8,
};

#endif
