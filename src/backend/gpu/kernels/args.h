/* The arguments of every kernel: the contract between host and device. The host reads it as C, where a
 * device pointer is a number, and the kernels as C++. The equations are with the kernels.
 *
 * A row is one token of a pass. A row of activations is padded with zeros to a multiple of MR_K_PAD
 * values, and `stride` is such a length. "x16" is the 16-bit float of prefill's GEMMs (see port.h).
 * "Streams" are the residual streams R, [rows][streams][stride]. A "pick" is one of a row's routed
 * experts. */
#ifndef MR_KERNELS_ARGS_H
#define MR_KERNELS_ARGS_H

#include "backend/shape.h"

#include <stdint.h>

#ifdef __cplusplus
#define MR_PTR(type) type *
#else
#define MR_PTR(type) uint64_t
#endif

enum {
    MR_K_PAD = 64,
    MR_K_GROUP = 32,                           /* values that share an activation scale */
    MR_K_PAGE = 256,                           /* tokens in a page of the KV cache */
    MR_K_MATRICES = 5,                         /* that one launch multiplies by the same input */
    MR_K_PICKS = MR_DECODE_ROWS * MR_MAX_USED, /* in a layer of a decode pass */
    MR_K_NGRAM_BACK = (MR_CONV_TAPS - 1) * MR_NGRAM,
    MR_K_SPECULATIVE = MR_DECODE_ROWS - 1, /* the most speculative rows of a sequence in a pass */
};

/* ---- Common parts ---- */

/* How a matrix lies in memory: as in the file, as packed.h says, or as hc_weights.h says. */
enum { MR_K_PLAIN, MR_K_PACKED, MR_K_HC_DOWN, MR_K_HC_UP };

typedef struct mr_k_matrix {
    MR_PTR(const uint8_t) data; /* 16 bytes on either side are readable */
    uint32_t rows, cols;
    uint32_t row_bytes; /* of a tile, unless the layout is plain */
    uint16_t type, layout;
    float scale; /* of every weight; projections, dequantize and pack_hc apply it */
} mr_k_matrix;

/* Dense matrices of the types that releases use are packed: each tile of MR_K_TILE rows becomes a run of
 * chunks of MR_K_CHUNK columns, which a warp reads whole (see packed.h).
 * X(type, bits of a code, bytes of scales in a chunk) */
// clang-format off
#define MR_K_PACKED_TYPES(X) \
    X(F32, 32, 0)   X(F16, 16, 0)     X(BF16, 16, 0)   X(Q2_0, 2, 64)  X(Q4_0, 4, 128) X(Q5_0, 5, 128) \
    X(Q8_0, 8, 128) X(IQ4_NL, 4, 128) X(IQ4_XS, 4, 96) X(Q3_K, 3, 160) X(Q4_K, 4, 160) X(Q5_K, 5, 160) \
    X(Q6_K, 6, 160)
/* The types of routed experts that have kernels of their own. Others, and a gate and up of two types, share
 * kernels that choose at run time. */
#define MR_K_GATE_TYPES(X) X(Q2_0) X(IQ2_XXS) X(IQ2_XS) X(IQ2_S) X(IQ3_XXS) X(IQ3_S) X(Q4_K) X(MXFP4) X(NVFP4)
#define MR_K_DOWN_TYPES(X) X(Q2_0) X(IQ4_NL) X(MXFP4) X(NVFP4) X(Q5_1) X(Q5_K)
// clang-format on
enum { MR_K_TILE = 8, MR_K_CHUNK = 256 };

/* The scale of MR_K_GROUP int8 activations. */
typedef struct mr_k_group {
    float scale;
    int16_t sums[2]; /* of the codes in each half */
} mr_k_group;

/* The activations of decode, [rows][stride]: in f32 for float weights, and in int8 for quantised ones. */
typedef struct mr_k_activations {
    MR_PTR(float) values;
    MR_PTR(int8_t) codes;
    MR_PTR(mr_k_group) groups;
    uint32_t stride;
} mr_k_activations;

/* One token of a pass. Its sequence's state starts with the page table of the KV cache. */
typedef struct mr_k_row {
    MR_PTR(uint8_t) state;
    uint32_t position;
    uint32_t before, after;     /* rows of the same segment */
    uint8_t side;               /* which buffer of each mr_k_history holds the earlier tokens */
    uint8_t accepted, rejected; /* of the speculative rows in the sequence's last pass */
    uint8_t speculative;        /* these three are as in mr_segment */
    uint8_t joint_rms, chained;
} mr_k_row;

/* The inputs of earlier tokens that a convolution, a block key or the MTP layer needs. A state has two
 * buffers of them: a pass reads one and writes the other. A buffer has the latest token first, and room
 * for MR_K_SPECULATIVE more than are needed, so that rejected rows are simply skipped. */
typedef struct mr_k_history {
    uint32_t offset; /* in a state */
    uint32_t width;  /* floats from one token to the next */
} mr_k_history;

/* Weights that the next kernels will read. A kernel prefetches them into L2 once its own have arrived, so
 * that memory stays busy while it ends. Only kernels that fill the GPU do: a few multiprocessors would
 * take too long. */
typedef struct mr_k_prefetch {
    MR_PTR(const uint8_t) data;
    uint32_t bytes;
} mr_k_prefetch;

/* ---- utility.cu ---- */

enum { MR_K_BLOCK_THREADS = 256 }; /* of the element-wise kernels */

typedef struct mr_k_copy {
    MR_PTR(void) to;
    MR_PTR(const void) from;
    uint32_t count;        /* in units of 16 bytes */
    MR_PTR(uint32_t) flag; /* if set, one block copies and then stores *flag_value there for the host */
    MR_PTR(const uint32_t) flag_value;
} mr_k_copy;

typedef struct mr_k_store {
    MR_PTR(uint64_t) to;
    uint64_t value;
} mr_k_store;

/* ---- ngram.cu ---- */

typedef struct mr_k_ngram {
    MR_PTR(const mr_k_row) rows;
    MR_PTR(float) streams;
    MR_PTR(float) projected; /* keys, which become the convolution's inputs, then the value */
    MR_PTR(const float) key_norm;
    MR_PTR(const float) query_norm;
    MR_PTR(const float) conv_norm;
    MR_PTR(const float) conv;
    mr_k_history history;
    uint32_t hidden_size, stride, projected_stride, value_column;
    float epsilon;
} mr_k_ngram;

/* ---- mtp.cu ---- */

enum { MR_K_MTP_THREADS = 320, MR_K_MTP_SUMS = 4 * MR_K_MTP_THREADS / 32 };

/* The inputs of the MTP layer's projection, one for each stream of a row: the token's embedding, then that
 * stream at the token before, both normalised. */
typedef struct mr_k_mtp_input {
    MR_PTR(const mr_k_row) rows;
    mr_k_matrix embeddings;
    MR_PTR(float) streams;
    MR_PTR(const float) norm; /* [streams][2 * hidden size, padded] */
    /* A single stream first passes through an output norm: the second, the MTP layer's, if a draft pass
     * made it. */
    MR_PTR(const float) output_norms[2];
    uint32_t stream_count;
    mr_k_history history; /* of the streams */
    uint32_t drafted;     /* offset in a state of the streams of its last draft pass */
    uint32_t draft;       /* whether this is a draft pass */
    float epsilon;
    mr_k_activations out; /* decode only */
    MR_PTR(uint16_t) x16; /* prefill only */
} mr_k_mtp_input;

/* ---- pack.cu and dequantize.cu ---- */

typedef struct mr_k_pack {
    mr_k_matrix from;
    MR_PTR(uint8_t) to;
    uint32_t tile_bytes;
} mr_k_pack;

typedef struct mr_k_pack_hc {
    mr_k_matrix from, to;
    uint32_t hidden_size;
} mr_k_pack_hc;

typedef struct mr_k_dequantize_rows {
    mr_k_matrix rows;
    MR_PTR(float) streams; /* each of `stream_count` gets the row */
    uint32_t stream_count;
    MR_PTR(uint16_t) x16;
    mr_k_activations out;
} mr_k_dequantize_rows;

/* Dequantises a matrix to x16 and pads both sides with zeros, as [cols /
 * MR_K_GEMM_STEP][rows][MR_K_GEMM_STEP], so that the GEMM reads whole cache lines. */
typedef struct mr_k_dequantize {
    mr_k_matrix matrix;
    MR_PTR(uint16_t) out;
} mr_k_dequantize;

/* ---- matvec.cu: dense matrices in decode ---- */

enum { MR_K_FEW_ROWS = 4, MR_K_ANY_ROWS = 2 }; /* for a block of matvec_few and of matvec_any */
enum { MR_K_MATVEC_WARPS = 10, MR_K_MATVEC_SHARED = 4 * MR_DECODE_ROWS * MR_K_MATVEC_WARPS * MR_K_TILE };

/* One matrix of a launch. */
typedef struct mr_k_matvec_part {
    mr_k_matrix matrix;
    uint32_t column;       /* of the output */
    uint16_t tiles, warps; /* a block has this many tiles, and this many warps for each */
} mr_k_matvec_part;

typedef struct mr_k_matvec {
    uint32_t ends[MR_K_MATRICES]; /* of each part's blocks */
    uint32_t rows;
    mr_k_activations in;
    MR_PTR(float) out;
    MR_PTR(const float) inject; /* if set, `out` is the streams, which get hc_post: R += inject * result */
    uint32_t out_stride;
    uint32_t copy_bits; /* with `inject`: there are 2^copy_bits streams */
    mr_k_prefetch prefetch;
    mr_k_matvec_part parts[MR_K_MATRICES];
} mr_k_matvec;

/* ---- hc_decode.cu: hyper-connections in decode ---- */

enum { MR_K_HC_DOWN_THREADS = 320, MR_K_HC_DOWN_ROWS = 8, MR_K_HC_UP_THREADS = 320 };

typedef struct mr_k_hc_pre {
    uint32_t hidden_size, rank, partial_stride, rows;
    MR_PTR(const float) streams;
    MR_PTR(const float) norm; /* [MR_HC_STREAMS][stride] */
    mr_k_matrix matrix;       /* down or up */
    mr_k_matrix inject;
    uint32_t stride;
    float epsilon;
    MR_PTR(float)
    partial; /* [rows][partial_stride][MR_HC_STREAMS]: each stream's share of down R, padded, and inject R */
    MR_PTR(float) scales;  /* [rows][MR_HC_STREAMS]: 1 / rms */
    MR_PTR(float) weights; /* [rows][MR_HC_STREAMS]: w */
    mr_k_prefetch prefetch;
    mr_k_activations out; /* u */
} mr_k_hc_pre;

/* ---- rowwise.cu ---- */

enum { MR_K_ROW_THREADS = 256, MR_K_ROW_SHARED = 4 * MR_K_ROW_THREADS / 32 };

/* RMSNorm, which is hc_pre for a single stream. */
typedef struct mr_k_norm {
    MR_PTR(const float) streams;
    MR_PTR(const float) norm; /* padded */
    MR_PTR(float) weights;    /* w */
    uint32_t hidden_size;
    float epsilon;
    mr_k_activations out; /* in decode */
    MR_PTR(uint16_t) x16; /* in prefill */
} mr_k_norm;

/* The hidden activations of a dense FFN in decode. */
typedef struct mr_k_swiglu_decode {
    MR_PTR(const float) gate;
    MR_PTR(const float) up;
    uint32_t in_stride, width;
    mr_k_activations out;
} mr_k_swiglu_decode;

/* The hidden activations of the shared expert, or of a dense FFN, in prefill. */
typedef struct mr_k_swiglu_prefill {
    MR_PTR(const float) gate;
    MR_PTR(const float) up;
    MR_PTR(uint16_t) hidden;
    uint32_t rows, in_stride, stride;
} mr_k_swiglu_prefill;

typedef struct mr_k_control_vector {
    MR_PTR(float) streams;
    MR_PTR(const float) vector; /* padded */
    uint32_t stride, projects;  /* see mr_weights */
} mr_k_control_vector;

/* ---- delta_net.cu and delta_prefill.cu ---- */

enum {
    MR_K_DELTA_THREADS = 512,                             /* hold one head's state */
    MR_K_DELTA_FLOATS = 3 * MR_DELTA_HEAD + 4,            /* of a token, in shared memory */
    MR_K_UPDATE_FLOATS = 2 * MR_DELTA_HEAD + 4,           /* a token's update of a head: key, delta, decay */
    MR_K_UPDATES = MR_K_SPECULATIVE * MR_K_UPDATE_FLOATS, /* a state has room for these, for each head */

    MR_K_DELTA_CHUNK = 32, /* tokens that prefill takes at a time */
    MR_K_KEY_CHUNK_BYTES = 4 * MR_K_DELTA_CHUNK * MR_DELTA_HEAD,
    MR_K_VALUE_CHUNK_BYTES = MR_K_DELTA_CHUNK * (2 * MR_DELTA_HEAD + 4 * MR_K_DELTA_CHUNK + 8),
    MR_K_PREPARE_SHARED = 26624,
    MR_K_SCAN_SHARED = 46336,
};

typedef struct mr_k_delta {
    MR_PTR(const mr_k_row) rows;
    MR_PTR(const float) projected; /* q, k and v, then the columns named below */
    MR_PTR(const float) conv;
    MR_PTR(const float) decay;
    MR_PTR(const float) dt_bias;
    MR_PTR(const float) norm;
    uint32_t matrices, updates; /* offsets in a state */
    mr_k_history history;
    uint32_t projected_stride, gate_column, alpha_column, beta_column;
    uint32_t key_heads, value_heads;
    float epsilon;
    mr_k_activations out; /* decode only */
    /* Prefill only. */
    MR_PTR(uint8_t) chunks; /* from delta_prepare to delta_scan */
    MR_PTR(uint16_t) x16;
    uint32_t first_row, row_count; /* a segment's committed rows, or its speculative ones */
} mr_k_delta;

/* Applies the first `count` saved updates, those of accepted drafts, to every head of a sequence. */
typedef struct mr_k_delta_replay {
    MR_PTR(float) matrices;
    MR_PTR(const float) updates;
    uint32_t count;
} mr_k_delta_replay;

/* ---- rope.cu, indexer.cu and attention.cu ---- */

enum {
    MR_K_ATTEND_THREADS = 128,
    MR_K_ATTEND_KEYS = 32,   /* in a tile */
    MR_K_ATTEND_SPLITS = 33, /* blocks that share a head's keys in decode */
    MR_K_ATTEND_SHARED = 48448,
    MR_K_DENSE_QUERIES = 64, /* that share a tile of keys in dense prefill */
    MR_K_DENSE_THREADS = 256,
    MR_K_DENSE_SHARED = 62976,
    MR_K_PARTIAL = MR_HEAD + 4, /* a split's sums, then its maximum score and its total weight */
    MR_K_SCORE_ROWS = 16,
    MR_K_SCORE_STRIDE = MR_INDEX_HEAD + 8,
    MR_K_SELECT_THREADS = 512,
    MR_K_SELECT_BINS = 2048,
    MR_K_SELECT_WORDS = MR_K_SELECT_BINS + 2 * MR_K_SELECT_THREADS / 32 + 4, /* of shared memory, */
    MR_K_SELECT_RUN = 16, /* and one more for each run of this many scores, and for each selected block */
    MR_K_STAGE_PARTS = 8, /* blocks that copy a page */
    MR_K_F16_KV_BYTES = 4 * MR_HEAD,
    MR_K_INT8_GROUP = 64, /* values that share a scale */
    MR_K_INT8_KV_BYTES = 2 * MR_HEAD + 4 * MR_HEAD / MR_K_INT8_GROUP,
};

/* A page of the KV cache is [layers][MR_K_PAGE][kv_heads] entries, then each layer's block keys in f16. An
 * entry is a key and a value: in f16, or as int8 with 128 added and then their scales in f16. */
typedef struct mr_k_attention {
    MR_PTR(const mr_k_row) rows;
    MR_PTR(const float) projected; /* queries and gates, then the columns named below */
    MR_PTR(const float) rope;      /* [rows][cos, sin][MR_ROPE / 2] */
    MR_PTR(const float) block_rope;
    MR_PTR(const float) q_norm;
    MR_PTR(const float) k_norm;
    MR_PTR(const float) index_q_norm;
    MR_PTR(const float) index_k_norm;
    MR_PTR(uint16_t) queries;       /* f16 [rows][heads][MR_HEAD] */
    MR_PTR(uint16_t) index_queries; /* f16 [rows][index_heads][MR_INDEX_HEAD] */
    MR_PTR(float) scores;           /* [row_count][score_stride] */
    MR_PTR(uint32_t) blocks;        /* [rows][index_blocks] */
    MR_PTR(uint32_t) masks;         /* if set, `blocks` again, as a bit for each: [rows][mask_words] */
    MR_PTR(float) partial;          /* decode only: [rows][heads][splits][MR_K_PARTIAL] */
    MR_PTR(uint16_t) x16;           /* prefill only */
    mr_k_activations out;           /* decode only */
    MR_PTR(uint8_t) staged;         /* if set, a copy in VRAM of the layer's entries, page after page */
    mr_k_history history;
    uint32_t kv_offset, block_keys; /* offsets in a page */
    uint32_t page_keys; /* if set, the block keys lie in the state instead, and this far from page to page */
    uint32_t kv_bytes;
    uint32_t window; /* if set, a row attends to at most this many tokens, and never to the first */
    uint32_t projected_stride, k_column, v_column, index_q_column, index_k_column;
    uint32_t heads, kv_heads, index_heads; /* no index heads: dense attention */
    uint32_t index_blocks, mask_words, splits;
    uint32_t first_row, row_count, tile_rows, score_stride; /* the rows to score, select and attend for */
    uint32_t max_runs;                                      /* whose maxima fit the top-k's shared memory */
    float epsilon;
} mr_k_attention;

/* ---- moe_route.cu, expert_matvec.cu and moe_combine.cu: the MoE in decode ---- */

/* The expert table holds an address with one of these in its low bits. */
enum { MR_K_IN_VRAM = 0, MR_K_IN_RAM = 1, MR_K_CPU_ONLY = 2, MR_K_LOCATION_MASK = 3 };
enum {
    MR_K_ROUTE_SHARED = 1024 /* plus each routing warp's */,
    MR_K_COMBINE_THREADS = 128,
    MR_K_ON_GPU = 255
};

enum { MR_K_TOP_K_WORDS = MR_MAX_EXPERTS + 32 }; /* of shared memory, for a warp's top-k */

/* One expert that the GPU computes, and the picks of it. Pick p is choice p % experts_used of row p /
 * experts_used. */
typedef struct mr_k_job {
    MR_PTR(const uint8_t) expert;
    uint32_t count;         /* 0 in the jobs that a layer does not need */
    uint16_t in_ram, index; /* in its layer */
    uint64_t picks, rows;   /* a byte each */
} mr_k_job;

typedef struct mr_k_routing {
    mr_k_job jobs[MR_K_PICKS];
    float weights[MR_K_PICKS];
    uint8_t cpu_row[MR_K_PICKS]; /* among the CPU's results, or MR_K_ON_GPU */
    uint32_t cpu_picks;
} mr_k_routing;

enum { MR_K_KEEPING_LAYERS = 64 };

/* The parameters of a pass that change while its graph stays the same. */
typedef struct mr_k_pass_params {
    uint32_t seq_no;                /* layer l posts seq_no + l to the mailbox, */
    uint32_t end_seq_no;            /* and the end of the last layer posts this */
    uint8_t on_gpu[MR_K_PICKS + 8]; /* how many missed experts the GPU takes, by their number */
    /* By layer, or null: an empty slot of the expert cache, for the first expert that crosses PCIe. */
    MR_PTR(uint8_t) keep_at[MR_K_KEEPING_LAYERS];
} mr_k_pass_params;

enum { MR_K_ANSWER_LINES = 8 }; /* for each row */

/* The GPU-CPU handshake, in pinned host memory. The GPU writes the CPU's picks and then a sequence number
 * to `posted`. The CPU computes them and copies that number to `answered`, for each row with such a pick.
 * Each flag has a cache line to itself. The blocks that wait read different ones, because reads of one line
 * cross PCIe one after another. */
typedef struct mr_k_mailbox {
    uint32_t posted, served, after_posted[30]; /* `served` is the host's note of its last answer */
    uint32_t answered[MR_DECODE_ROWS][MR_K_ANSWER_LINES][32];
    uint32_t picks;               /* for the CPU, grouped by expert */
    uint32_t choices[MR_K_PICKS]; /* expert * MR_DECODE_ROWS + row */
} mr_k_mailbox;

/* Statistics of one layer of a pass. Times are the low bits of the GPU's clock, in nanoseconds. */
typedef struct mr_k_layer_stats {
    uint32_t routed_at, computed_at, answered_at;
    uint8_t on_gpu, on_cpu; /* missed experts */
    uint8_t missed_picks, cpu_picks;
    uint32_t first_fetched; /* if `on_gpu` is not 0, the expert that `keep_at` gets */
} mr_k_layer_stats;

typedef struct mr_k_route {
    uint32_t layer, rows, experts, used;
    MR_PTR(const float) projected; /* router logits, then the columns named below */
    uint32_t projected_stride, gate_column, up_column, stride;
    MR_PTR(const uint64_t) table; /* this layer's */
    MR_PTR(const mr_k_pass_params) params;
    MR_PTR(mr_k_routing) routing;
    MR_PTR(mr_k_layer_stats) stats;
    MR_PTR(uint16_t) picks;
    mr_k_matvec_part shared_down;
    MR_PTR(float) shared_results;
    MR_PTR(mr_k_mailbox) mailbox;
    MR_PTR(const float) in;
    MR_PTR(float) cpu_in; /* in host memory */
} mr_k_route;

typedef struct mr_k_combine {
    uint32_t stride, used, logit_stride, layer;
    MR_PTR(const mr_k_routing) routing;
    MR_PTR(const float) results;
    MR_PTR(const float) shared_results;
    MR_PTR(const float) shared_logits;
    MR_PTR(float) streams;
    MR_PTR(const float) inject;
    MR_PTR(mr_k_layer_stats) stats;
    MR_PTR(const mr_k_pass_params) params;
    MR_PTR(uint32_t) timed_out;
    MR_PTR(const mr_k_mailbox) mailbox;
    MR_PTR(const float) cpu_out; /* in host memory */
} mr_k_combine;

/* ---- gemm.cu: the vision encoder's matrices ---- */

enum { MR_K_GEMM_ROWS = 128, MR_K_GEMM_STAGES = 3, MR_K_GEMM_STEP = 32, MR_K_GEMM_STRIDE = 40 };

typedef struct mr_k_gemm {
    MR_PTR(const uint16_t) in;      /* [rows][stride] */
    MR_PTR(const uint16_t) weights; /* see mr_k_dequantize */
    MR_PTR(float) out;              /* [rows][columns] */
    uint32_t rows, columns, stride;
} mr_k_gemm;

/* ---- hc_prefill.cu and hc_gemm.cu: hyper-connections in prefill ---- */

enum {
    MR_K_HC_POST_THREADS = 320,
    MR_K_HC_GEMM_THREADS = 128,
    MR_K_HC_GEMM_ROWS = 128,
    MR_K_HC_GEMM_STEP = 64,
    MR_K_HC_GEMM_SHARED = 36864,
    MR_K_HC_GEMM_HIP_SHARED = 28672,
    MR_K_HC_DOWN_COLUMNS = 112, /* three blocks have the rank of 320, and inject */
};

/* Adds inject * y to the streams, if y is set, and leaves them divided by their RMS in `normed`.
 * residual_add, for a single stream, only adds. */
typedef struct mr_k_hc_post {
    MR_PTR(float) streams;
    MR_PTR(uint16_t) normed;
    MR_PTR(const float) inject;
    MR_PTR(const float) y; /* [slices][rows][stride], to be summed */
    uint32_t slices;
    /* If these are set, y is the shared expert's result, and the MoE's sum takes its place. */
    MR_PTR(const uint16_t) results; /* [slots][stride], bf16 */
    MR_PTR(const uint32_t) slots;   /* [picks] */
    MR_PTR(const float) weights;    /* [picks] */
    MR_PTR(const float) shared_logits;
    uint32_t logit_stride, used;
    uint32_t hidden_size, stride;
    float epsilon;
} mr_k_hc_post;

typedef struct mr_k_hc_gemm {
    MR_PTR(const uint16_t) in; /* [rows][matrix.cols] */
    mr_k_matrix matrix;
    MR_PTR(const float) norm;
    uint32_t rows;
    /* For down. */
    uint32_t depth;               /* of a split-K slice */
    MR_PTR(const uint8_t) inject; /* a tile like down's, if set */
    MR_PTR(float) partial;
    /* For up: the result gates `normed` * `norm`, and the mean over the streams goes to `mixed`. */
    MR_PTR(const uint16_t) normed;
    MR_PTR(uint16_t) mixed;
} mr_k_hc_gemm;

typedef struct mr_k_hc_activate {
    MR_PTR(const float) partial; /* [slices][rows][columns]: down, padded, then inject */
    MR_PTR(uint16_t) hidden;
    MR_PTR(float) weights;
    uint32_t slices, rows, columns, rank;
} mr_k_hc_activate;

/* ---- moe_sort.cu: routing in prefill ---- */

/* A pick's slot is its index once the picks are sorted by expert. */
typedef struct mr_k_sort {
    MR_PTR(const float) logits;
    MR_PTR(uint32_t) chosen; /* [picks] */
    MR_PTR(float) weights;
    MR_PTR(uint32_t) slots;
    MR_PTR(uint32_t) slot_rows;
    MR_PTR(uint32_t) counts; /* [experts] */
    MR_PTR(const uint32_t) first_slots;
    uint32_t logit_stride, rows, experts, used;
} mr_k_sort;

/* Converts rows between the GPU's x16 and the CPU's f32. */
typedef struct mr_k_row_transfer {
    MR_PTR(uint16_t) x16;
    MR_PTR(float) floats;
    MR_PTR(const uint32_t) slot_rows; /* if not set, slot i is row i */
    uint32_t stride;
} mr_k_row_transfer;

/* ---- portable.cu ---- */

enum { MR_K_EXCHANGE_BYTES = 2048 }; /* of shared memory, which a portable kernel needs beyond its own */

/* The kernels that also exist as portable_NAME. X(the fallback that uses it, its file, NAME) */
// clang-format off
#define MR_K_PORTABLE_KERNELS(X) \
    X(DECODE, dequantize, dequantize_rows)              X(DECODE, ngram, ngram_gate) \
    X(DECODE, matvec, matvec_any)                       X(DECODE, hc_decode, hc_down) \
    X(DECODE, hc_decode, hc_up_any)                     X(DECODE, rowwise, rms_norm) \
    X(DECODE, rowwise, swiglu_decode)                   X(DECODE, rowwise, control_vector) \
    X(DECODE, delta_net, delta_step)                    X(DECODE, delta_net, delta_step_silu) \
    X(DECODE, moe_route, moe_route)                     X(DECODE, expert_matvec, expert_matvec_gate_up_any) \
    X(DECODE, expert_matvec, expert_matvec_down_any)    X(DECODE, mtp, mtp_input_hc) \
    X(DECODE, mtp, mtp_input_single)                    X(PREFILL, gemm, gemm_wide) \
    X(PREFILL, gemm, gemm_narrow) \
    X(PREFILL, mmq, quantize_rows)                      X(PREFILL, mmq, mmq_thin) \
    X(PREFILL, expert_gemm, expert_gemm_thin)           X(PREFILL, expert_gemm, q2_0_expert_gemm_thin) \
    X(PREFILL, delta_prefill, delta_prepare)            X(PREFILL, delta_prefill, delta_scan) \
    X(PREFILL, delta_prefill, delta_scan_silu) \
    X(PREFILL, delta_net, delta_speculate)              X(PREFILL, delta_net, delta_speculate_silu) \
    X(PREFILL, hc_gemm, hc_gemm_down)                   X(PREFILL, hc_gemm, hc_gemm_up) \
    X(PREFILL, moe_sort, moe_top_k)                     X(PREFILL, hc_prefill, hc_post_norm) \
    X(PREFILL, vision, vision_add)                      X(ATTENTION, rope, rope_store_kv) \
    X(ATTENTION, indexer, indexer_score)                X(ATTENTION, indexer, indexer_top_k) \
    X(ATTENTION, attention, attention_f16)              X(ATTENTION, attention, attention_int8) \
    X(ATTENTION, attention, attention_dense_f16)        X(ATTENTION, attention, attention_dense_int8) \
    X(ATTENTION, attention, attention_merge)            X(ATTENTION, vision, vision_attention)
// clang-format on

#endif
