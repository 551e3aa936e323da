/* The operations of a decode pass, which has at most MR_DECODE_ROWS rows and is bound by memory bandwidth.
 * Their launches depend only on the number of rows, so a pass is captured once as a graph and then
 * replayed. */
#include "backend/gpu/ops.h"

/* The buffer for the input of projection `next`. */
static mr_k_activations inner_rows(const mr_gpu *gpu, const mr_projection *next) {
    mr_k_activations inner = gpu->decode.inner;
    inner.stride = mr_padded(next->matrices[0].cols);
    return inner;
}

static void ngram(mr_gpu *gpu) {
    mr_gpu_dequantize_ngram(gpu, (mr_k_dequantize_rows){.out = gpu->decode.inner});
    mr_decode_matvec_batch(gpu, "n-gram projection", &gpu->dense.ngram, gpu->decode.inner);
    mr_gpu_add_ngram(gpu);
}

static void hc_pre(mr_gpu *gpu, const mr_dense_hc *hc) {
    mr_decode_hc_pre(gpu, hc, gpu->pass.buffers->streams, gpu->pass.batch->rows);
}

static void delta(mr_gpu *gpu, uint32_t layer) {
    const mr_dense_layer *dense = &gpu->dense.layers[layer];
    uint32_t rows = gpu->pass.batch->rows;
    mr_decode_matvec_batch(gpu, "DeltaNet in", &dense->in, gpu->decode.input);
    mr_k_delta step = mr_gpu_delta_arguments(gpu, layer);
    step.out = inner_rows(gpu, &dense->out);

    MR_LAUNCH_EITHER(&gpu->kernels, gpu->dims->delta_gate == MR_DELTA_GATE_SIGMOID, delta_step,
                     delta_step_silu, "DeltaNet", step.value_heads, rows, mr_delta_step_shared(rows), step);
    mr_decode_hc_post(gpu, "DeltaNet out", &dense->out);
}

static void attention(mr_gpu *gpu, uint32_t layer) {
    const mr_dense_layer *dense = &gpu->dense.layers[layer];
    mr_decode_matvec_batch(gpu, "attention QKV", &dense->in, gpu->decode.input);
    mr_k_attention a = mr_gpu_attention_arguments(gpu, layer);
    a.partial = gpu->decode.attention_partial;
    a.out = inner_rows(gpu, &dense->out);

    a.splits = MR_K_ATTEND_SPLITS;
    a.row_count = gpu->pass.batch->rows;
    a.tile_rows = 1; /* the rows may be of different sequences */
    a.score_stride = mr_score_stride(gpu->max_context);
    mr_gpu_rope_store_kv(gpu, &a);
    if (a.index_heads && gpu->max_context / MR_INDEX_BLOCK > a.index_blocks)
        mr_gpu_select_blocks(gpu, &a,
                             MR_MIN(mr_blocks(gpu->max_context, MR_K_PAGE), 2 * gpu->info->multiprocessors));
    mr_gpu_attend(gpu, &a);
    MR_LAUNCH(&gpu->kernels, attention_merge, "attention merge", a.heads, a.row_count, 0, a);
    mr_decode_hc_post(gpu, "attention out", &dense->out);
}

static void dense_ffn(mr_gpu *gpu, const mr_dense_layer *dense) {
    mr_decode_matvec_batch(gpu, "FFN gate, up", &dense->moe, gpu->decode.input);
    const mr_k_swiglu_decode a = {
        .gate = gpu->pass.buffers->projected,
        .up = gpu->pass.buffers->projected + sizeof(float) * dense->moe.columns[MR_FFN_UP],
        .in_stride = dense->moe.columns[dense->moe.count],
        .width = gpu->dims->shared_width,
        .out = inner_rows(gpu, &dense->shared_down),
    };
    MR_LAUNCH(&gpu->kernels, swiglu_decode, "SwiGLU", mr_blocks(a.out.stride / 8, MR_K_BLOCK_THREADS),
              gpu->pass.batch->rows, 0, a);
    mr_decode_hc_post(gpu, "FFN down", &dense->shared_down);
}

static void moe(mr_gpu *gpu, uint32_t layer) {
    if (gpu->dims->experts)
        mr_decode_moe(gpu, layer);
    else
        dense_ffn(gpu, &gpu->dense.layers[layer]);
}

/* A main pass's report goes first, so the host plans the expert swaps while the GPU computes the logits. A
 * draft pass goes on in mr_decode_finish_draft. */
static void logits(mr_gpu *gpu) {
    gpu->pass.reported = true;
    if (!gpu->pass.batch->draft)
        mr_mailbox_post_report(gpu);
    if (mr_has_next_stage(gpu->backend.weights))
        mr_gpu_send_streams(gpu);
    if (gpu->pass.batch->logit_count)
        mr_decode_logits(gpu, gpu->pass.buffers->streams, gpu->pass.batch->rows);
}

const mr_pass_ops mr_decode_ops = {mr_gpu_embed, ngram, hc_pre, delta, attention, moe, logits};
