/* What the host hands each kernel. Read as C by the host, to which a device pointer is a number, and as
 * C++ by the kernels.
 *
 * A row of activations is padded with zeros to a multiple of MR_K_PAD values; `stride` is such a length.
 * "Shorts" are the 16-bit floats that prompts multiply (see port_cuda.h). */
#ifndef MR_KERNELS_ARGS_H
#define MR_KERNELS_ARGS_H

#include "backend/shape.h"

#include <stdint.h>

#ifdef __cplusplus
#define MR_AT(type) type *
#else
#define MR_AT(type) uint64_t
#endif

enum {
    MR_K_PAD = 64,
    MR_K_GROUP = 32,                           /* values that share an activation scale */
    MR_K_PAGE = 256,                           /* tokens in a page of K/V */
    MR_K_MATRICES = 5,                         /* that one launch multiplies by the same input */
    MR_K_PICKS = MR_DECODE_ROWS * MR_MAX_USED, /* in a layer of a decode pass */
    MR_K_NGRAM_BACK = (MR_CONV_TAPS - 1) * MR_NGRAM,
    MR_K_SPECULATIVE = MR_DECODE_ROWS - 1, /* the most rows that can be taken back */
};

/* ---- Common parts ---- */

typedef struct mr_k_matrix {
    MR_AT(const uint8_t) data; /* 16 bytes on either side are readable */
    uint32_t rows, cols;
    uint32_t row_bytes; /* if it is packed, of a tile */
    uint16_t type, packed;
} mr_k_matrix;

/* Dense matrices of the types that releases use are packed: each MR_K_TILE rows become a run of chunks of
 * MR_K_CHUNK columns, which a warp reads whole (see packed.h).
 * X(type, bits of a code, bytes of scales in a chunk) */
// clang-format off
#define MR_K_PACKED_TYPES(X) \
    X(F32, 32, 0)   X(F16, 16, 0)     X(BF16, 16, 0)   X(Q2_0, 2, 64)  X(Q4_0, 4, 128) X(Q5_0, 5, 128) \
    X(Q8_0, 8, 128) X(IQ4_NL, 4, 128) X(IQ4_XS, 4, 96) X(Q3_K, 3, 160) X(Q4_K, 4, 160) X(Q5_K, 5, 160) \
    X(Q6_K, 6, 160)
/* The types of routed experts that have kernels of their own. Others, and a gate and up of two types, share
 * kernels that choose at run time. */
#define MR_K_GATE_TYPES(X) X(Q2_0) X(IQ2_XXS) X(IQ2_XS) X(IQ2_S) X(IQ3_XXS) X(IQ3_S) X(Q4_K)
#define MR_K_DOWN_TYPES(X) X(Q2_0) X(IQ4_NL) X(Q5_1) X(Q5_K)
// clang-format on
enum { MR_K_TILE = 8, MR_K_CHUNK = 256 };

typedef struct mr_k_group {
    float scale;
    int16_t sums[2]; /* of the codes in each half */
} mr_k_group;

/* Rows of a decode pass, as floats for float weights and in 8 bits for quantised ones. */
typedef struct mr_k_activations {
    MR_AT(float) values;
    MR_AT(int8_t) codes;
    MR_AT(mr_k_group) groups;
    uint32_t stride;
} mr_k_activations;

/* A state starts with the addresses of its K/V pages. */
typedef struct mr_k_row {
    MR_AT(uint8_t) state;
    uint32_t position;
    uint32_t before, after;     /* rows of the same segment */
    uint8_t side;               /* of the histories, that holds the earlier tokens */
    uint8_t accepted, rejected; /* the tentative rows of the sequence's last pass */
    uint8_t speculative;        /* these three are as in mr_segment */
    uint8_t joint_rms, chained;
} mr_k_row;

/* The inputs of earlier tokens that a convolution, a block key or the draft layer needs. A state has two
 * sides of them: a pass reads one and writes the other. A side has the latest token first, and room for
 * MR_K_SPECULATIVE more than are needed, so that dropping rows only means skipping them. */
typedef struct mr_k_history {
    uint32_t offset; /* in a state */
    uint32_t width;  /* floats from one token to the next */
} mr_k_history;

/* Weights that the next kernels will read. A kernel asks for them once its own have arrived, so that memory
 * stays busy while it ends. Only kernels that fill the card do: a few multiprocessors would take too long. */
typedef struct mr_k_prefetch {
    MR_AT(const uint8_t) data;
    uint32_t bytes;
} mr_k_prefetch;

/* ---- utility.cu ---- */

enum { MR_K_BLOCK_THREADS = 256 }; /* of every kernel that gives a thread a few values */

typedef struct mr_k_copy {
    MR_AT(void) to;
    MR_AT(const void) from;
    uint32_t count;       /* of 16 bytes */
    MR_AT(uint32_t) flag; /* if set, one block copies and then stores *flag_value there for the host */
    MR_AT(const uint32_t) flag_value;
} mr_k_copy;

typedef struct mr_k_store {
    MR_AT(uint64_t) to;
    uint64_t value;
} mr_k_store;

/* ---- inputs.cu ---- */

typedef struct mr_k_dequantize_rows {
    mr_k_matrix rows;
    MR_AT(float) streams; /* each of `stream_count` gets the row */
    uint32_t stream_count;
    MR_AT(uint16_t) x16;
    mr_k_activations out;
} mr_k_dequantize_rows;

typedef struct mr_k_ngram {
    MR_AT(const mr_k_row) rows;
    MR_AT(float) streams;
    MR_AT(float) projected; /* keys, which become the convolution's inputs, then the value */
    MR_AT(const float) key_norm;
    MR_AT(const float) query_norm;
    MR_AT(const float) conv_norm;
    MR_AT(const float) conv;
    mr_k_history history;
    uint32_t hidden_size, stride, projected_stride, value_column;
    float epsilon;
} mr_k_ngram;

/* ---- draft.cu ---- */

enum { MR_K_MTP_THREADS = 320, MR_K_MTP_SUMS = 4 * MR_K_MTP_THREADS / 32 };

/* The inputs of the draft layer's first product, one for each stream of a row: the token's embedding, then
 * that stream at the token before, both normalised. */
typedef struct mr_k_mtp_input {
    MR_AT(const mr_k_row) rows;
    mr_k_matrix embeddings;
    MR_AT(float) streams;
    MR_AT(const float) norm; /* [streams][2 * width, padded] */
    /* A sibling's stream is first normalised as for the logits: by the second if a draft pass made it. */
    MR_AT(const float) output_norms[2];
    uint32_t stream_count;
    mr_k_history history; /* of the streams */
    uint32_t drafted;     /* offset in a state of the streams of its last draft pass */
    uint32_t draft;       /* whether this is one */
    float epsilon;
    mr_k_activations out; /* decode only */
    MR_AT(uint16_t) x16;  /* prompts only */
} mr_k_mtp_input;

/* ---- pack.cu ---- */

typedef struct mr_k_pack {
    mr_k_matrix from;
    MR_AT(uint8_t) to;
    uint32_t tile_bytes;
} mr_k_pack;

/* Decodes matrices to shorts, one below the other, each padded with zero rows to a multiple of MR_K_PAD. The
 * output is [stride / MR_K_GEMM_STEP][rows][MR_K_GEMM_STEP], so that a product reads whole cache lines. */
typedef struct mr_k_dequantize {
    mr_k_matrix matrices[MR_K_MATRICES];
    uint32_t first_rows[MR_K_MATRICES + 1]; /* in the output */
    MR_AT(uint16_t) out;
    uint32_t rows, stride;
    /* For a mixer's down: columns are padded stream by stream and multiplied by `norm`. */
    MR_AT(const float) norm;
    /* For a mixer's up: 16 rows of each stream follow one another. */
    uint32_t interleave;
    uint32_t hidden_size;
} mr_k_dequantize;

/* ---- project.cu: dense matrices by a few rows ---- */

enum { MR_K_FEW_ROWS = 4, MR_K_ANY_ROWS = 2 }; /* for a block of matvec_few and of matvec_any */
enum { MR_K_MATVEC_WARPS = 10, MR_K_MATVEC_SHARED = 4 * MR_DECODE_ROWS * MR_K_MATVEC_WARPS * MR_K_TILE };

typedef struct mr_k_matvec_part {
    mr_k_matrix matrix;
    uint32_t column;       /* of the output */
    uint16_t tiles, warps; /* a block has this many tiles, and this many warps for each */
} mr_k_matvec_part;

typedef struct mr_k_matvec {
    uint32_t ends[MR_K_MATRICES]; /* of each product's blocks */
    uint32_t rows;
    mr_k_activations in;
    MR_AT(float) out;
    MR_AT(const float) inject; /* if set, `out` is the streams, and gets inject * the product added */
    uint32_t out_stride;
    uint32_t copy_bits; /* with `inject`: there are 2^copy_bits streams */
    mr_k_prefetch prefetch;
    mr_k_matvec_part parts[MR_K_MATRICES];
} mr_k_matvec;

/* ---- mixer.cu: reading the streams for a few rows ---- */

enum { MR_K_HC_DOWN_THREADS = 320, MR_K_HC_DOWN_ROWS = 8, MR_K_HC_UP_THREADS = 512 };
enum { MR_K_HC_UP_SPAN = 320 }; /* columns of up that a block holds in registers */

typedef struct mr_k_hc_pre {
    uint32_t hidden_size, rank, partial_stride, rows;
    MR_AT(const float) streams;
    MR_AT(const float) norm; /* [MR_HC_STREAMS][stride] */
    mr_k_matrix matrix;      /* down or up */
    mr_k_matrix inject;
    uint32_t stride;
    float epsilon;
    MR_AT(float)
    partial; /* [rows][MR_HC_STREAMS][partial_stride]: each stream's share of down, padded, and inject */
    MR_AT(float) scales;  /* [rows][MR_HC_STREAMS]: 1 / rms */
    MR_AT(float) weights; /* [rows][MR_HC_STREAMS]: w */
    mr_k_prefetch prefetch;
    mr_k_activations out;      /* u */
    MR_AT(int8_t) interleaved; /* its codes again, as `weave` orders them */
} mr_k_hc_pre;

/* ---- rowwise.cu ---- */

enum { MR_K_ROW_THREADS = 256, MR_K_ROW_SHARED = 4 * MR_K_ROW_THREADS / 32 };

/* Reads a sibling's stream. */
typedef struct mr_k_norm {
    MR_AT(const float) streams;
    MR_AT(const float) norm; /* padded */
    MR_AT(float) weights;    /* w */
    uint32_t hidden_size;
    float epsilon;
    mr_k_activations out; /* these two in a decode pass, as in mr_k_hc_pre */
    MR_AT(int8_t) interleaved;
    MR_AT(uint16_t) x16; /* in a prompt */
} mr_k_norm;

/* The inner rows of a dense FFN in a decode pass. */
typedef struct mr_k_swiglu_decode {
    MR_AT(const float) gate;
    MR_AT(const float) up;
    uint32_t in_stride, width;
    mr_k_activations out;
} mr_k_swiglu_decode;

typedef struct mr_k_control_vector {
    MR_AT(float) streams;
    MR_AT(const float) vector; /* padded */
    uint32_t stride, projects; /* see mr_weights */
} mr_k_control_vector;

/* ---- delta.cu ---- */

enum {
    MR_K_DELTA_THREADS = 512, /* hold one head's state */
    MR_K_SCAN_THREADS = 128,
    MR_K_SCAN_TOKENS = 16,
    MR_K_SCAN_FLOATS = 2 * MR_DELTA_HEAD + MR_K_SCAN_THREADS / 4 + 4, /* of a token, in shared memory */
    MR_K_DELTA_FLOATS = 3 * MR_DELTA_HEAD + 4,                        /* likewise, in a decode pass */
    MR_K_UPDATE_FLOATS = 2 * MR_DELTA_HEAD + 4, /* what a token does to a head: key, changes, decay */
    MR_K_UPDATES = MR_K_SPECULATIVE * MR_K_UPDATE_FLOATS, /* a state has room for these, for each head */
};

typedef struct mr_k_delta {
    MR_AT(const mr_k_row) rows;
    MR_AT(const float) projected; /* q, k and v, then the columns named below */
    MR_AT(const float) conv;
    MR_AT(const float) decay;
    MR_AT(const float) dt_bias;
    MR_AT(const float) norm;
    uint32_t matrices, updates; /* offsets in a state */
    mr_k_history history;
    uint32_t projected_stride, gate_column, alpha_column, beta_column;
    uint32_t key_heads, value_heads;
    float epsilon;
    mr_k_activations out; /* decode only */
                          /* Prompts only. */
    MR_AT(float) mixed;   /* [rows][channels]: q, k and v after the convolution; o replaces v */
    MR_AT(float) gates;   /* [rows][value_heads][4]: decay, beta, q . k */
    MR_AT(uint16_t) x16;
    uint32_t first_row; /* of the segment to scan */
} mr_k_delta;

/* Applies the first `count` updates of every head of a sequence. */
typedef struct mr_k_delta_replay {
    MR_AT(float) matrices;
    MR_AT(const float) updates;
    uint32_t count;
} mr_k_delta_replay;

/* ---- attention.cu and select.cu ---- */

enum {
    MR_K_ATTEND_THREADS = 128,
    MR_K_ATTEND_KEYS = 32,   /* in a tile */
    MR_K_ATTEND_SPLITS = 33, /* blocks that share a head's keys in a decode pass */
    MR_K_ATTEND_SHARED = 46400,
    MR_K_DENSE_QUERIES = 64, /* that share a tile of keys when a prompt attends densely */
    MR_K_DENSE_THREADS = 256,
    MR_K_DENSE_SHARED = 58624,
    MR_K_PARTIAL = MR_HEAD + 4, /* a split's sums, then its greatest score and its total weight */
    MR_K_SCORE_ROWS = 16,
    MR_K_SCORE_STRIDE = MR_INDEX_HEAD + 8,
    MR_K_SELECT_THREADS = 512,
    MR_K_SELECT_BINS = 2048,
    MR_K_SELECT_WORDS = MR_K_SELECT_BINS + 2 * MR_K_SELECT_THREADS / 32 + 4, /* of shared memory, */
    MR_K_SELECT_RUN = 16, /* and 1.5 more for each run of this many scores */
    MR_K_STAGE_PARTS = 8, /* blocks that copy a page */
    MR_K_F16_KV_BYTES = 4 * MR_HEAD,
    MR_K_INT8_GROUP = 64, /* values that share a scale */
    MR_K_INT8_KV_BYTES = 2 * MR_HEAD + 4 * MR_HEAD / MR_K_INT8_GROUP,
};

/* A page holds [layers][MR_K_PAGE][kv_heads] cells, then each layer's block keys in f16. A cell is a key and
 * a value: in f16, or as bytes with 128 added and then their scales in f16. */
typedef struct mr_k_attention {
    MR_AT(const mr_k_row) rows;
    MR_AT(const float) projected; /* queries and gates, then the columns named below */
    MR_AT(const float) rope;      /* [rows][cos, sin][MR_ROPE / 2] */
    MR_AT(const float) block_rope;
    MR_AT(const float) q_norm;
    MR_AT(const float) k_norm;
    MR_AT(const float) index_q_norm;
    MR_AT(const float) index_k_norm;
    MR_AT(uint16_t) queries;       /* f16 [rows][heads][MR_HEAD] */
    MR_AT(uint16_t) index_queries; /* f16 [rows][index_heads][MR_INDEX_HEAD] */
    MR_AT(float) scores;           /* [row_count][score_stride] */
    MR_AT(uint32_t) blocks;        /* [rows][index_blocks] */
    MR_AT(float) partial;          /* decode only: [rows][heads][splits][MR_K_PARTIAL] */
    MR_AT(uint16_t) x16;           /* prompts only */
    mr_k_activations out;          /* decode only */
    MR_AT(uint8_t) staged;         /* if set, a copy of the layer's cells, of all pages in turn */
    mr_k_history history;
    uint32_t kv_offset, block_keys; /* offsets in a page */
    uint32_t page_keys; /* if set, the block keys lie in the state instead, and this far from page to page */
    uint32_t kv_bytes;
    uint32_t window; /* if set, a row attends to at most this many tokens, and never to the first */
    uint32_t projected_stride, k_column, v_column, index_q_column, index_k_column;
    uint32_t heads, kv_heads, index_heads; /* no index heads: dense attention */
    uint32_t index_blocks, splits;
    uint32_t first_row, row_count, tile_rows, score_stride; /* the rows to score, select and attend for */
    float epsilon;
} mr_k_attention;

/* ---- route.cu and experts.cu: the MoE of a decode pass ---- */

/* The expert table holds an address with one of these in its low bits. */
enum { MR_K_IN_VRAM = 0, MR_K_IN_RAM = 1, MR_K_CPU_ONLY = 2, MR_K_LOCATION_MASK = 3 };
enum {
    MR_K_ROUTE_SHARED = 1024 /* and the choosing warps' */,
    MR_K_COMBINE_THREADS = 128,
    MR_K_ON_GPU = 255
};

enum { MR_K_TOP_K_WORDS = MR_MAX_EXPERTS + 32 }; /* of shared memory, for a warp that chooses experts */

/* Pick p is choice p % experts_used of row p / experts_used. */
typedef struct mr_k_job {
    MR_AT(const uint8_t) expert;
    uint32_t count; /* 0 in the jobs that a layer does not need */
    uint32_t in_ram;
    uint64_t picks, rows; /* a byte each */
} mr_k_job;

typedef struct mr_k_routing {
    mr_k_job jobs[MR_K_PICKS];
    float weights[MR_K_PICKS];
    uint8_t cpu_row[MR_K_PICKS]; /* among the CPU's results, or MR_K_ON_GPU */
    uint32_t cpu_picks;
} mr_k_routing;

/* What the host decides for a pass. */
typedef struct mr_k_pass_params {
    uint32_t seq_no;                /* layer l posts ticket + l, */
    uint32_t end_seq_no;            /* and the end of the last layer posts this */
    uint8_t on_gpu[MR_K_PICKS + 8]; /* by the number of missed experts */
} mr_k_pass_params;

/* In host memory. Each flag has a cache line to itself. */
typedef struct mr_k_mailbox {
    uint32_t posted, after_posted[31];
    uint32_t answered, after_answered[31];
    uint32_t picks;               /* for the CPU, grouped by expert */
    uint32_t choices[MR_K_PICKS]; /* expert * MR_DECODE_ROWS + row */
} mr_k_mailbox;

/* One layer of a pass. Times are the low bits of the GPU's clock, in nanoseconds. */
typedef struct mr_k_layer_stats {
    uint32_t routed_at, computed_at, answered_at;
    uint8_t on_gpu, on_cpu; /* missed experts */
    uint8_t missed_picks, cpu_picks;
} mr_k_layer_stats;

typedef struct mr_k_route {
    uint32_t layer, rows, experts, used;
    MR_AT(const float) projected; /* router logits, then the columns named below */
    uint32_t projected_stride, gate_column, up_column, stride;
    MR_AT(const uint64_t) table; /* this layer's */
    MR_AT(const mr_k_pass_params) params;
    MR_AT(mr_k_routing) routing;
    MR_AT(mr_k_layer_stats) stats;
    MR_AT(uint16_t) picks;
    mr_k_matvec_part shared_down;
    MR_AT(float) shared_results;
    MR_AT(mr_k_mailbox) mailbox;
    MR_AT(const float) in;
    MR_AT(float) cpu_in; /* in host memory */
} mr_k_route;

enum {
    MR_K_EXPERT_WARPS = 4,
    MR_K_GATE_ROWS = 4, /* for a warp */
    MR_K_DOWN_ROWS = 16,
    /* The kernels for Q2_0 have more, need rows of whole units, and leave a gap after each unit of input. */
    MR_K_Q2_0_GATE_ROWS = 8,
    MR_K_Q2_0_DOWN_ROWS = 32,
    MR_K_Q2_0_UNIT = 128,
    MR_K_Q2_0_GAP = 16,
};

typedef struct mr_k_expert_matvec {
    MR_AT(const mr_k_job) jobs;
    uint32_t rows, cols;
    uint32_t staged; /* bytes of shared memory for each warp */
    uint32_t hidden_stride;
    uint32_t in_place; /* experts_in_any has no room for `in` in shared memory */
    struct {
        uint32_t offset, row_bytes, type;
    } parts[2];           /* gate and up, or down */
    mr_k_activations in;  /* gate and up only */
    MR_AT(float) hidden;  /* [picks][gate, up][hidden_stride] */
    MR_AT(float) results; /* [picks][in.stride] */
} mr_k_expert_matvec;

typedef struct mr_k_combine {
    uint32_t stride, used, logit_stride, layer;
    MR_AT(const mr_k_routing) routing;
    MR_AT(const float) results;
    MR_AT(const float) shared_results;
    MR_AT(const float) shared_logits;
    MR_AT(float) streams;
    MR_AT(const float) inject;
    MR_AT(mr_k_layer_stats) stats;
    MR_AT(const mr_k_pass_params) params;
    MR_AT(uint32_t) timed_out;
    MR_AT(const mr_k_mailbox) mailbox;
    MR_AT(const float) cpu_out; /* in host memory */
} mr_k_combine;

/* ---- gemm.cu: matrices by many rows ---- */

enum { MR_K_GEMM_ROWS = 128, MR_K_GEMM_STAGES = 3, MR_K_GEMM_STEP = 32, MR_K_GEMM_STRIDE = 40 };

typedef struct mr_k_gemm {
    MR_AT(const uint16_t) in;      /* [rows][stride] */
    MR_AT(const uint16_t) weights; /* see mr_k_dequantize */
    MR_AT(float) out;              /* [slices][rows][columns] */
    uint32_t rows, columns, stride;
    uint32_t depth; /* of a slice of the sum */
    /* gemm_hc_up only: the product gates `normed` * `norm`, and the mean over the streams goes to `mixed`. */
    MR_AT(const uint16_t) normed;
    MR_AT(const float) norm;
    MR_AT(uint16_t) mixed;
} mr_k_gemm;

/* ---- streams.cu: the streams of a prompt ---- */

enum { MR_K_HC_POST_THREADS = 320 };

/* Adds inject * y to the streams, if there is a y, and leaves them divided by their RMS in `normed`.
 * residual_add, for a sibling, only adds. */
typedef struct mr_k_hc_post {
    MR_AT(float) streams;
    MR_AT(uint16_t) normed;
    MR_AT(const float) inject;
    MR_AT(const float) y; /* [slices][rows][stride], to be summed */
    uint32_t slices;
    /* If these are set, y is the shared expert's result, and the MoE's sum takes its place. */
    MR_AT(const uint16_t) results; /* [slots][stride] */
    MR_AT(const uint32_t) slots;   /* [picks] */
    MR_AT(const float) weights;    /* [picks] */
    MR_AT(const float) shared_logits;
    uint32_t logit_stride, used;
    uint32_t hidden_size, stride;
    float epsilon;
} mr_k_hc_post;

typedef struct mr_k_hc_activate {
    MR_AT(const float) partial; /* [slices][rows][columns]: down, padded to `stride`, then inject */
    MR_AT(uint16_t) hidden;
    MR_AT(float) weights;
    uint32_t slices, rows, columns, stride;
} mr_k_hc_activate;

/* The inner rows of the shared expert, or of a dense FFN. */
typedef struct mr_k_swiglu_prefill {
    MR_AT(const float) gate;
    MR_AT(const float) up;
    MR_AT(uint16_t) hidden;
    uint32_t rows, in_stride, stride;
} mr_k_swiglu_prefill;

/* ---- sort.cu and expert_gemm.cu: the MoE of a prompt ---- */

/* A pick's slot is its place once the picks are grouped by expert. */
typedef struct mr_k_sort {
    MR_AT(const float) logits;
    MR_AT(uint32_t) chosen; /* [picks] */
    MR_AT(float) weights;
    MR_AT(uint32_t) slots;
    MR_AT(uint32_t) slot_rows;
    MR_AT(uint32_t) counts; /* [experts] */
    MR_AT(const uint32_t) first_slots;
    uint32_t logit_stride, rows, experts, used;
} mr_k_sort;

/* Rows between the GPU's shorts and the CPU's floats. */
typedef struct mr_k_row_transfer {
    MR_AT(uint16_t) x16;
    MR_AT(float) floats;
    MR_AT(const uint32_t) slot_rows; /* if not set, slot i is row i */
    uint32_t stride;
} mr_k_row_transfer;

enum {
    MR_K_EXPERT_TILE_THREADS = 256,
    MR_K_EXPERT_TILE_ROWS = 128,  /* of weights; for gate and up, half each */
    MR_K_EXPERT_TILE_SLOTS = 128, /* at most */
    MR_K_THIN_TILE_SLOTS = 32,    /* in the kernels that trade them for more blocks at a time */
    MR_K_EXPERT_TILE_STEP = 64,
    MR_K_EXPERT_TILE_STRIDE = 72,

    MR_K_EXPERT_TILES = 480, /* fit a kernel's parameters */
};

/* Some of one expert's slots. */
typedef struct mr_k_expert_tile {
    uint32_t expert; /* offset from `base`, in units of 256 bytes */
    uint32_t slots;  /* first * 256 + count */
} mr_k_expert_tile;

typedef struct mr_k_expert_gemm {
    MR_AT(const uint8_t) base;
    mr_k_matrix parts[3];     /* `data` is an offset in the expert */
    MR_AT(const uint16_t) in; /* [rows][stride] */
    MR_AT(const uint32_t) slot_rows;
    MR_AT(uint16_t) hidden;  /* [slots][hidden_stride] */
    MR_AT(uint16_t) results; /* [slots][stride] */
    uint32_t stride, hidden_stride;
    uint32_t tile_slots, raw_stride; /* these size the shared memory */
    mr_k_expert_tile tiles[MR_K_EXPERT_TILES];
} mr_k_expert_gemm;

/* ---- portable.cu ---- */

enum { MR_K_EXCHANGE_BYTES = 2048 }; /* of shared memory, which a portable kernel needs beyond its own */

/* The kernels that also exist as portable_NAME. X(the fallback that takes it, its file, NAME) */
// clang-format off
#define MR_K_PORTABLE_KERNELS(X) \
    X(DECODE, embedding, dequantize_rows)                 X(DECODE, embedding, ngram_gate) \
    X(DECODE, matvec, matvec_any)                X(DECODE, hc_decode, hc_down_any) \
    X(DECODE, hc_decode, hc_up_any)                   X(DECODE, rowwise, rms_norm) \
    X(DECODE, rowwise, swiglu_decode)                 X(DECODE, rowwise, control_vector) \
    X(DECODE, delta_net, delta_step)                   X(DECODE, delta_net, delta_step_silu) \
    X(DECODE, moe_route, moe_route)                        X(DECODE, expert_matvec, expert_matvec_gate_up_any) \
    X(DECODE, expert_matvec, expert_matvec_down_any)            X(DECODE, mtp, mtp_input_hc) \
    X(DECODE, mtp, mtp_input_single)                     X(PREFILL, gemm, gemm_wide) \
    X(PREFILL, gemm, gemm_narrow)                  X(PREFILL, gemm, gemm_hc_up) \
    X(PREFILL, expert_gemm, expert_gemm_gate_up_any)          X(PREFILL, expert_gemm, expert_gemm_down_any) \
    X(PREFILL, delta_net, delta_prepare)               X(PREFILL, delta_net, delta_scan) \
    X(PREFILL, delta_net, delta_finish)                X(PREFILL, delta_net, delta_finish_silu) \
    X(PREFILL, moe_sort, moe_top_k)                 X(PREFILL, hc_prefill, hc_post_norm) \
    X(PREFILL, vision, vision_add)                 X(ATTENTION, rope, rope_store_kv) \
    X(ATTENTION, indexer, indexer_score)             X(ATTENTION, indexer, indexer_top_k) \
    X(ATTENTION, attention, attention_f16)            X(ATTENTION, attention, attention_int8) \
    X(ATTENTION, attention, attention_dense_f16)    X(ATTENTION, attention, attention_dense_int8) \
    X(ATTENTION, attention, attention_merge)       X(ATTENTION, vision, vision_attention)
// clang-format on

#endif
