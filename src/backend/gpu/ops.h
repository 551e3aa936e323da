/* The operations of the GPU back end, file by file. A file calls only those that are listed before it, and
 * gpu.c puts the operations into mr_backend_ops.
 *
 * R is the residual streams, f32 [rows][hc_count][stride]. u is the input of an attention, DeltaNet or MoE,
 * and w the weights with which its output is added to R. */
#ifndef MR_BACKEND_GPU_OPS_H
#define MR_BACKEND_GPU_OPS_H

#include "backend/gpu/context.h"

/* ---- decode_matvec.c: dense weights by at most MR_DECODE_ROWS rows ---- */

/* The weights from `from` on, for the kernel before them to prefetch into L2. */
mr_k_prefetch mr_decode_prefetch(const mr_gpu *gpu, mr_address from);
/* Chooses how blocks and warps divide `matrix`. */
mr_k_matvec_part mr_matvec_plan(const mr_gpu *gpu, mr_k_matrix matrix);
static inline uint32_t mr_matvec_blocks(const mr_k_matvec_part *part) {
    return mr_blocks(part->matrix.rows, (uint64_t)MR_K_TILE * part->tiles);
}
/* `matvec` names the input, the output and the rows. This adds the weights, and launches it. */
void mr_decode_matvec(mr_gpu *gpu, const char *label, const mr_projection *projection, mr_k_matvec matvec);
/* projected = projection . in, for the batch's rows. */
void mr_decode_matvec_batch(mr_gpu *gpu, const char *label, const mr_projection *projection,
                            mr_k_activations in);

/* ---- encoder_gemm.c ---- */

/* out = weights . in, from x16 to f32, both padded. It needs no pass. */
void mr_encoder_gemm(mr_gpu *gpu, mr_k_dequantize weights, mr_address in, uint32_t rows, mr_address out);

/* ---- mmq_shared.c: the blocks of prefill's GEMMs ---- */

enum { MR_TOKEN_TILE = 16 };

/* A block multiplies any of `parts` by activations in `form`. */
typedef struct mr_mmq_operands {
    const mr_k_mmq_weights *parts;
    uint32_t count, form;
    bool dense; /* or of experts */
} mr_mmq_operands;

/* Whether the kernels were compiled for AMD. */
bool mr_is_amd(const mr_gpu *gpu);
/* Whether the GPU dequantises weights to f16 and multiplies x16 activations. */
bool mr_mmq_dequantizes(const mr_gpu *gpu);
/* The shared memory of a block. */
size_t mr_mmq_shared(const mr_gpu *gpu, mr_mmq_operands of, uint32_t block_tokens);
/* The most tokens that a block should take, or a thin one. */
uint32_t mr_mmq_max_tokens(const mr_gpu *gpu, mr_mmq_operands of, bool thin);

/* ---- prefill_mmq.c: quantised weights by many rows ---- */

mr_k_mmq_weights mr_mmq_weights(mr_k_matrix matrix);
/* Describes activations [rows][stride] that lie at `data` in `form`. */
mr_k_mmq_rows mr_mmq_rows(mr_address data, uint32_t form, uint32_t rows, uint32_t stride);
/* Brings x16 activations into `form`. The result is valid until the next call. */
mr_k_mmq_rows mr_mmq_input(mr_gpu *gpu, mr_address x16, uint32_t form, uint32_t rows, uint32_t stride);
/* The fastest split-K of a projection of the batch, among those whose outputs fit `max_columns`. */
uint32_t mr_prefill_slices(const mr_gpu *gpu, const mr_projection *projection, uint64_t max_columns);
/* out = projection . in, from x16 [rows][cols, padded] to f32 [slices][rows][columns]. */
void mr_prefill_project(mr_gpu *gpu, const char *label, const mr_projection *projection, mr_address in,
                        uint32_t rows, mr_address out, uint32_t slices);
/* The same for the batch's rows. */
void mr_prefill_linear(mr_gpu *gpu, const char *label, const mr_projection *projection, mr_address in,
                       mr_address out, uint32_t slices);

/* ---- hyper_connections.c ---- */

/* u, w = hc_pre(R), for `rows` rows of R that start at `streams`. */
void mr_decode_hc_pre(mr_gpu *gpu, const mr_dense_hc *hc, mr_address streams, uint32_t rows);
/* R += w (out . inner) */
void mr_decode_hc_post(mr_gpu *gpu, const char *label, const mr_projection *out);
void mr_prefill_hc_pre(mr_gpu *gpu, const mr_dense_hc *hc);
/* R += w y, where `post` names y. Also updates `normed`. */
void mr_prefill_hc_post(mr_gpu *gpu, mr_k_hc_post post);
/* Updates `normed` after R has changed in any other way. */
void mr_prefill_normalise(mr_gpu *gpu);
/* Applies the layer's control vector to R. */
void mr_gpu_steer(mr_gpu *gpu, uint32_t layer);

/* ---- handoff.c: R from one pipeline stage to the next ---- */

void mr_gpu_receive_streams(mr_gpu *gpu); /* in place of the embedding */
void mr_gpu_send_streams(mr_gpu *gpu);    /* in place of the logits */

/* ---- shared_ops.c: what decode and prefill do alike ---- */

/* The batch's embeddings in VRAM, valid for the next kernel. */
mr_k_matrix mr_gpu_embeddings(mr_gpu *gpu);
void mr_gpu_embed(mr_gpu *gpu);
/* Dequantises the batch's n-gram rows to the outputs that `dequantize` names. */
void mr_gpu_dequantize_ngram(mr_gpu *gpu, mr_k_dequantize_rows dequantize);
/* R += Ngram(R), once `projected` holds the keys and the value. */
void mr_gpu_add_ngram(mr_gpu *gpu);
mr_k_delta mr_gpu_delta_arguments(const mr_gpu *gpu, uint32_t layer);
static inline size_t mr_delta_step_shared(uint32_t rows) {
    return sizeof(float[MR_K_UPDATES]) + rows * sizeof(float[MR_K_DELTA_FLOATS]);
}
mr_k_attention mr_gpu_attention_arguments(const mr_gpu *gpu, uint32_t layer);
/* Applies the norms and RoPE to the queries and keys, and writes the keys and values to the KV cache. */
void mr_gpu_rope_store_kv(mr_gpu *gpu, const mr_k_attention *attention);
/* The indexer's top-k, for the rows that `attention` names. `page_blocks` thread blocks share their pages. */
void mr_gpu_select_blocks(mr_gpu *gpu, const mr_k_attention *attention, uint32_t page_blocks);
void mr_gpu_attend(mr_gpu *gpu, const mr_k_attention *attention);

/* ---- mtp.c ---- */

void mr_gpu_mtp_input(mr_gpu *gpu);
void mr_gpu_mtp_store_kv(mr_gpu *gpu);
/* At the end of a draft pass: saves R as the input of the next draft. */
void mr_gpu_mtp_save_streams(mr_gpu *gpu);

/* ---- mailbox.c: the host's side of a running pass ---- */

/* Computes the CPU's experts of `layer`, if the GPU has posted any. */
void mr_mailbox_answer(mr_gpu *gpu, uint32_t layer);
/* Launches the copy of a decode pass's report to the host. */
void mr_mailbox_post_report(mr_gpu *gpu);
/* Answers a decode pass until a kernel posts its `end_seq_no` to `flag`. Returns false if the GPU stopped
 * before that. */
bool mr_mailbox_serve_until(mr_gpu *gpu, const uint32_t *flag);
/* The same, until its report has come. */
bool mr_mailbox_serve(mr_gpu *gpu);

/* ---- logits.c ---- */

/* The logits of at most MR_DECODE_ROWS rows of R, which start at `streams`. A draft pass gets only as
 * far as the head's input. */
void mr_decode_logits(mr_gpu *gpu, mr_address streams, uint32_t rows);
/* The rest of a draft pass, which is no part of its graph, since the head's rows change from pass to pass. */
void mr_decode_finish_draft(mr_gpu *gpu);
/* Waits for the logits of the rows from `first_row` on, and gives those that are `wanted` to the batch's
 * callbacks. After top logits, the end of the pass may still be running. */
void mr_gpu_deliver_logits(mr_gpu *gpu, const uint32_t *wanted, uint32_t count, uint32_t first_row);

/* ---- decode_moe.c and prefill_moe.c ---- */

/* Refuses a model whose experts are too large for the decode kernels' shared memory. */
moraine_status mr_decode_check(const mr_gpu *gpu, moraine_error *error);
/* R += w MoE(u) */
void mr_decode_moe(mr_gpu *gpu, uint32_t layer);
/* hidden = silu(gate) * up, of the shared expert or a dense FFN. They are matrix `gate` of `in`, and the
 * next. */
void mr_prefill_swiglu(mr_gpu *gpu, const mr_projection *in, uint32_t gate, mr_address hidden);
/* Runs the experts, and returns the arguments with which hc_post sums their results. */
mr_k_hc_post mr_prefill_moe(mr_gpu *gpu, uint32_t layer);

/* ---- decode.c and prefill.c ---- */

/* The operations of mr_backend_ops that use other kernels in decode than in prefill. */
typedef struct mr_pass_ops {
    void (*embed)(mr_gpu *gpu);
    void (*ngram)(mr_gpu *gpu);
    void (*hc_pre)(mr_gpu *gpu, const mr_dense_hc *hc);
    void (*delta)(mr_gpu *gpu, uint32_t layer);
    void (*attention)(mr_gpu *gpu, uint32_t layer);
    void (*moe)(mr_gpu *gpu, uint32_t layer);
    void (*logits)(mr_gpu *gpu);
} mr_pass_ops;

extern const mr_pass_ops mr_decode_ops, mr_prefill_ops;

/* ---- state.c, checkpoint.c, taps.c and pass.c: as in mr_backend_ops ---- */

moraine_status mr_gpu_state_new(mr_backend *backend, mr_state **state, moraine_error *error);
void mr_gpu_state_free(mr_backend *backend, mr_state *state);
void mr_gpu_state_clear(mr_backend *backend, mr_state *state);
moraine_status mr_gpu_state_reserve(mr_backend *backend, mr_state *state, uint32_t tokens,
                                    moraine_error *error);
void mr_gpu_state_accept(mr_backend *backend, mr_state *state, uint32_t rows);
/* Applies the accepted speculative rows to the DeltaNet's state. A decode pass does that by itself. */
void mr_gpu_apply_accepted(mr_gpu *gpu, mr_gpu_state *state);

moraine_status mr_gpu_checkpoint_save(mr_backend *backend, mr_state *state, void *to, moraine_error *error);
moraine_status mr_gpu_checkpoint_load(mr_backend *backend, mr_state *state, const void *from,
                                      moraine_error *error);
moraine_status mr_gpu_page_save(mr_backend *backend, mr_state *state, uint32_t page, void *to,
                                moraine_error *error);
moraine_status mr_gpu_page_load(mr_backend *backend, mr_state *state, uint32_t page, const void *from,
                                moraine_error *error);

void mr_gpu_get(mr_backend *backend, mr_tap tap, void *out);
void mr_gpu_set(mr_backend *backend, mr_tap tap, const void *in);

moraine_status mr_gpu_begin_pass(mr_backend *backend, const mr_batch *batch, bool *replayed,
                                 moraine_error *error);
moraine_status mr_gpu_end_pass(mr_backend *backend, moraine_error *error);

#endif
