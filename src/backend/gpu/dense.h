/* The dense weights (all but the routed experts and the tables) in VRAM, in the order of their use.
 * Projections are repacked for the kernels where their type allows, hyper-connections are quantised to 8
 * bits, and all else is as in the files. */
#ifndef MR_BACKEND_GPU_DENSE_H
#define MR_BACKEND_GPU_DENSE_H

#include "backend/gpu/gpu.h"
#include "backend/stage.h"

static inline uint32_t mr_padded(uint32_t values) {
    return (uint32_t)mr_round_up(values, MR_K_PAD);
}

static inline bool mr_is_quantised(mr_type type) {
    return mr_type_describe(type)->block_values > 1;
}

/* Allocates the next `bytes` of one block of memory. From address 0, it measures that block. */
static inline mr_address mr_bump_alloc(mr_address *next, uint64_t bytes) {
    mr_address piece = *next;
    *next += mr_round_up(bytes, 256);
    return piece;
}

/* `matrix` as it lies in the file, but at `data`. */
static inline mr_k_matrix mr_matrix_at(const mr_matrix *matrix, mr_address data) {
    return (mr_k_matrix){
        data,       matrix->rows,           matrix->cols, (uint32_t)matrix->row_bytes, (uint16_t)matrix->type,
        MR_K_PLAIN, mr_matrix_scale(matrix)};
}

/* Matrices that share an input. Matrix i fills the output from columns[i]; columns[count] is its width. */
typedef struct mr_projection {
    uint32_t count;
    mr_k_matrix matrices[MR_K_MATRICES];
    uint32_t columns[MR_K_MATRICES + 1];
    mr_address end; /* of the last matrix */
} mr_projection;

enum { MR_NGRAM_KEY, MR_NGRAM_VALUE };
enum { MR_HC_DOWN, MR_HC_INJECT };
enum { MR_DELTA_QKV, MR_DELTA_GATE, MR_DELTA_ALPHA, MR_DELTA_BETA };
enum { MR_ATTENTION_Q, MR_ATTENTION_K, MR_ATTENTION_V, MR_ATTENTION_INDEX_Q, MR_ATTENTION_INDEX_K };
enum { MR_MOE_ROUTER, MR_MOE_SHARED_ROUTER, MR_MOE_SHARED_GATE, MR_MOE_SHARED_UP };
enum { MR_FFN_GATE, MR_FFN_UP }; /* in their place, without experts */

typedef struct mr_dense_hc {
    mr_address norm; /* padded stream by stream */
    mr_projection down, up;
} mr_dense_hc;

typedef struct mr_dense_layer {
    mr_dense_hc hc[2];     /* by mr_hc_role */
    mr_projection in, out; /* of the attention or the DeltaNet */
    mr_address q_norm, k_norm, index_q_norm, index_k_norm;
    mr_address conv, decay, dt_bias, norm;
    mr_projection moe, shared_down;
    mr_address expert_scales;  /* mr_moe's, or 0 */
    mr_address control_vector; /* padded */
} mr_dense_layer;

typedef struct mr_dense {
    mr_address base, end;
    mr_projection ngram, output;
    mr_address key_norm, query_norm, conv_norm, conv;
    mr_dense_hc output_hc;
    mr_dense_layer *layers;
    mr_address mtp_input_norm; /* see mr_k_mtp_input */
    mr_projection mtp_input;
    mr_dense_hc mtp_output_hc;
    mr_projection mtp_output; /* `output` again, or only some of its rows */
} mr_dense;

typedef struct mr_dense_sizes {
    uint64_t bytes;
    uint32_t ngram_columns, hc_columns, delta_columns, attention_columns, moe_columns;
    uint64_t staging; /* loading takes this much VRAM more, and twice as much RAM */
} mr_dense_sizes;

mr_dense_sizes mr_dense_measure(const mr_weights *weights);
/* Free `dense` after a failure too. */
moraine_status mr_dense_load(const mr_gpu_config *config, mr_stream *stream, mr_dense *dense,
                             moraine_error *error);
void mr_dense_free(mr_dense *dense, mr_device *device);

#endif
