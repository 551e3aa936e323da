/* A model as back ends see it: validated hyperparameters, and weights that still lie in the mapped files. The
 * files of backend/cpu/ have the equations in which each weight occurs. */
#ifndef MR_BACKEND_WEIGHTS_H
#define MR_BACKEND_WEIGHTS_H

#include "backend/shape.h"
#include "base/numbers.h"
#include "base/os.h"
#include "format/quant.h"

/* GGUF's general.architecture. model/hparams.c has a row of traits for each. */
typedef enum mr_arch { MR_ARCH_QWEN4EXP, MR_ARCH_QWEN35MOE, MR_ARCH_QWEN35 } mr_arch;

/* The activation of the Gated DeltaNet's output gate. */
typedef enum mr_delta_gate { MR_DELTA_GATE_SIGMOID, MR_DELTA_GATE_SILU } mr_delta_gate;

/* The parameters of YaRN, which model/rope.h describes. All are 0 without it. */
typedef struct mr_yarn {
    float factor;
    uint32_t original_context;
    float ramp_start, ramp_end; /* among RoPE's frequencies */
    float attention_factor;
} mr_yarn;

/* The hyperparameters. The comments give the values of Qwen3.8-Flash-Next. Back ends test traits and sizes,
 * never `arch`: a part that an architecture lacks (indexer, n-gram table, routed experts) has sizes of 0. */
typedef struct mr_dims {
    uint32_t layers, hidden_size, vocabulary, context; /* 48, 2560, 248320, 262144 */
    uint32_t hc_rank;                                  /* 320: of the hyper-connections' gate */
    uint32_t heads, kv_heads;                          /* 24, 2 */
    uint32_t index_heads, index_blocks;                /* 4, 512: the blocks that a token selects */
    uint32_t key_heads, value_heads;                   /* 16, 48: DeltaNet */
    uint32_t experts, experts_used;                    /* 512, 10 */
    uint32_t expert_width, shared_width;               /* 640, 640 */
    uint32_t ngram_heads, ngram_width;                 /* 16, 160: table rows for a token, values in each */
    uint32_t ngram_layer;                              /* 1; UINT32_MAX without a table */
    uint32_t attention_layers, delta_layers;           /* 12, 36 */
    uint32_t mtp_layers;                               /* 1 with an MTP file; not among the counts above */
    float epsilon, rope_base;                          /* 1e-6, 1e7 */
    mr_yarn yarn;
    mr_arch arch;
    uint32_t hc_count; /* residual streams: MR_HC_STREAMS with hyper-connections, else 1 */
    mr_delta_gate delta_gate;
    uint32_t mtp_experts; /* at least `experts`: the MTP layer may be the model's from before its pruning */
} mr_dims;

static inline uint32_t mr_experts_in(const mr_dims *dims, uint32_t layer) {
    return layer < dims->layers ? dims->experts : MR_MAX(dims->experts, dims->mtp_experts);
}

/* An expert's id is layer * experts + index. So an MTP layer with more experts takes the ids of several
 * layers. Those that it leaves over are never picked. */
static inline uint32_t mr_id_layers(const mr_dims *dims) {
    const uint64_t for_mtp =
        dims->experts ? mr_divide_up(mr_experts_in(dims, dims->layers), dims->experts) : 1;
    return dims->layers + dims->mtp_layers * (uint32_t)for_mtp;
}

/* Without hyper-connections the model is a plain pre-norm transformer with one residual stream. */
static inline bool mr_has_hc(const mr_dims *dims) {
    return dims->hc_count > 1;
}

/* `rows` rows of `cols` values, without gaps. `cols` is a whole number of blocks, and nothing more. */
typedef struct mr_matrix {
    const uint8_t *data;
    const mr_file *file; /* which maps `data`; NULL in a copy */
    mr_type type;
    uint32_t rows, cols;
    size_t row_bytes;
    float scale; /* of a projection's weights, beyond the scales in its blocks; 0 if it has none */
} mr_matrix;

static inline float mr_matrix_scale(const mr_matrix *matrix) {
    return matrix->scale != 0 ? matrix->scale : 1;
}

/* Vectors and convolutions are decoded to f32 whatever their type in the file. Tap k of channel c is at
 * [MR_CONV_TAPS * c + k]. */

/* A hyper-connection, with wide = hc_count * hidden_size. A model with one stream has only the norm. */
typedef struct mr_hc {
    const float *norm;  /* [wide] */
    mr_matrix down, up; /* [hc_rank][wide], [wide][hc_rank] */
    mr_matrix inject;   /* [hc_count][wide]; no rows in `output_hc` */
} mr_hc;

/* A Gated DeltaNet block. */
typedef struct mr_delta {
    mr_matrix qkv, gate, alpha, beta, out;
    const float *conv, *a, *dt_bias, *norm;
} mr_delta;

/* An attention block. In `q`, each head is followed by its output gate. */
typedef struct mr_attention {
    mr_matrix q, k, v, out;
    const float *q_norm, *k_norm;
    bool sparse; /* if not, the indexer's fields are empty */
    mr_matrix index_q, index_k;
    const float *index_q_norm, *index_k_norm;
} mr_attention;

/* The matrices of an expert's SwiGLU. */
enum { MR_GATE, MR_UP, MR_DOWN, MR_PARTS };

/* A mixture-of-experts block. A dense FFN is a shared expert without routers. */
typedef struct mr_moe {
    mr_matrix router;
    mr_matrix shared_router; /* one row */
    mr_matrix shared[MR_PARTS];
    mr_matrix routed[MR_PARTS]; /* expert 0; expert e is e * stride bytes further on */
    size_t stride[MR_PARTS];
    const float *scales; /* NULL, or a factor for each routed matrix: [experts][MR_PARTS] */
    /* NULL, or for each expert the probability that a token picks it, by the user's profile. */
    const float *probabilities;
} mr_moe;

typedef struct mr_layer {
    bool attends;
    uint32_t kind_index; /* its index among the attention layers, or among the DeltaNet layers */
    mr_hc attention_hc, moe_hc;
    mr_attention attention; /* if it attends */
    mr_delta delta;         /* if not */
    mr_moe moe;
    const float *control_vector; /* NULL, or the d that follows the layer: [hidden_size] */
} mr_layer;

/* The n-gram embedding, which GGUF calls per-layer embedding (ple). */
typedef struct mr_ngram_weights {
    mr_matrix table; /* read with mr_file_read only */
    mr_matrix key, value;
    const float *key_norm, *query_norm, *conv_norm, *conv;
} mr_ngram_weights;

/* What the MTP layer has beyond an attention layer. */
typedef struct mr_mtp_weights {
    const float *embedding_norm, *streams_norm;
    mr_matrix eh_proj; /* [hidden_size][2 * hidden_size]: its columns take the embedding, then a stream */
    mr_hc output_hc;
} mr_mtp_weights;

typedef struct mr_weights {
    mr_dims dims;
    mr_matrix embedding, output;
    mr_hc output_hc;
    mr_ngram_weights ngram;
    mr_layer *layers; /* then the MTP layer, which attends densely and has the last `kind_index` */
    mr_mtp_weights mtp;
    bool steering_projects; /* d turns each stream h into h - (h . d) d, not into h + d */
    /* Of a pipeline stage (stage.h); NULL and 0 in a whole model. */
    const struct mr_weights *whole;
    uint32_t first_layer;
    /* The draft vocabulary, ascending. If there is one, a draft pass has logits for these tokens alone. */
    const moraine_token *draft_vocab;
    uint32_t draft_vocab_size;
} mr_weights;

/* The shape of the rows of `output` that a draft pass needs. It has no rows if that takes `output` itself. */
mr_matrix mr_draft_head(const mr_weights *weights);
/* Gathers some of its bytes. Safe from several threads. */
moraine_status mr_draft_head_read(const mr_weights *weights, uint64_t offset, uint64_t bytes, uint8_t *to,
                                  moraine_error *error);

static inline size_t mr_matrix_bytes(const mr_matrix *matrix) {
    return matrix->rows * matrix->row_bytes;
}

/* In RAM and VRAM an expert is its three parts, each as in the file, one after another. This is where
 * `part` starts; for MR_PARTS, the size of the whole. */
static inline size_t mr_expert_offset(const mr_moe *moe, int part) {
    size_t offset = 0;
    for (int before = 0; before < part; before++)
        offset += mr_round_up(mr_matrix_bytes(&moe->routed[before]), 256);
    return offset;
}

static inline size_t mr_expert_bytes(const mr_moe *moe) {
    return mr_expert_offset(moe, MR_PARTS);
}

#endif
