/* The operations of a decode pass. What they launch depends on the number of rows and on nothing else, so a
 * pass can be recorded once and replayed. */
#include "backend/gpu/pass.h"

/* R += w (out . inner) */
static void hc_post_norm(mr_gpu *gpu, const char *label, const mr_projection *out) {
    _Static_assert(MR_HC_STREAMS == 1 << 2, "a copy of each result for each stream");
    mr_decode_matvec(gpu, label, out,
                     (mr_k_matvec){.in = gpu->decode.inner,
                                   .out = gpu->buffers->streams,
                                   .inject = gpu->buffers->inject,
                                   .out_stride = gpu->stride,
                                   .copy_bits = mr_has_hc(gpu->dims) ? 2 : 0,
                                   .rows = gpu->batch->rows});
}

static mr_k_activations inner_rows(const mr_gpu *gpu, const mr_projection *reader) {
    mr_k_activations inner = gpu->decode.inner;
    inner.stride = mr_padded(reader->matrices[0].cols);
    return inner;
}

static void ngram(mr_gpu *gpu) {
    mr_gpu_unpack_ngram(gpu, (mr_k_dequantize_rows){.out = gpu->decode.inner});
    mr_decode_matvec_batch(gpu, "n-gram projection", &gpu->dense.ngram, gpu->decode.inner);
    mr_gpu_add_ngram(gpu);
}

static bool is_whole_bf16(const mr_k_matrix *matrix, uint32_t run) {
    return matrix->rows == 0 || (matrix->type == MR_BF16 && run % 8 == 0);
}

static void mix(mr_gpu *gpu, const mr_dense_hc *dense, mr_address streams, uint32_t rows) {
    const mr_decode_layout *buffers = &gpu->decode;
    if (!mr_has_hc(gpu->dims)) {
        mr_gpu_norm(gpu, dense, rows,
                    (mr_k_norm){.streams = streams,
                                .weights = buffers->common.inject,
                                .out = buffers->input,
                                .interleaved = buffers->interleaved});
        return;
    }
    mr_k_hc_pre a = {
        .hidden_size = gpu->dims->hidden_size,
        .rank = gpu->dims->hc_rank,
        .partial_stride = gpu->sizes.hc_columns,
        .rows = rows,
        .streams = streams,
        .norm = dense->norm,
        .matrix = dense->down.matrices[MR_HC_DOWN],
        .inject = dense->down.matrices[MR_HC_INJECT],
        .stride = gpu->stride,
        .epsilon = gpu->dims->epsilon,
        .partial = buffers->common.hc_partial,
        .scales = buffers->hc_scales,
        .weights = buffers->common.inject,
        .prefetch = mr_decode_prefetch(gpu, dense->down.end),
        .out = buffers->input,
        .interleaved = buffers->interleaved,
    };
    bool plain = is_whole_bf16(&a.matrix, a.hidden_size) && is_whole_bf16(&a.inject, a.hidden_size) &&
                 a.hidden_size <= 8 * MR_K_HC_DOWN_THREADS;
    mr_gpu_launch(gpu, gpu->kernels[plain ? MR_KERNEL_hc_down_bf16 : MR_KERNEL_hc_down_any], "mixer down",
                  (mr_grid){mr_blocks(a.rank, MR_K_HC_DOWN_ROWS) + (a.inject.rows > 0), MR_HC_STREAMS, 1},
                  rows * sizeof(float[MR_K_HC_DOWN_ROWS + 1][MR_K_HC_DOWN_THREADS / 32]), &a, sizeof a);

    a.matrix = dense->up.matrices[0];
    a.prefetch = mr_decode_prefetch(gpu, dense->up.end);
    plain = is_whole_bf16(&a.matrix, a.rank);
    mr_gpu_launch(gpu, gpu->kernels[plain ? MR_KERNEL_hc_up_bf16 : MR_KERNEL_hc_up_any], "mixer up",
                  (mr_grid){mr_blocks(a.hidden_size, MR_K_GROUP), 1, 1},
                  rows * sizeof(float[MR_K_HC_UP_SPAN + MR_HC_STREAMS * MR_K_GROUP]), &a, sizeof a);
}

static void read_streams(mr_gpu *gpu, const mr_dense_hc *mixer) {
    mix(gpu, mixer, gpu->buffers->streams, gpu->batch->rows);
}

static void delta(mr_gpu *gpu, uint32_t layer) {
    const mr_dense_layer *dense = &gpu->dense.layers[layer];
    uint32_t rows = gpu->batch->rows;
    mr_decode_matvec_batch(gpu, "DeltaNet in", &dense->in, gpu->decode.input);
    mr_k_delta step = mr_gpu_delta_arguments(gpu, layer);
    step.out = inner_rows(gpu, &dense->out);

    MR_LAUNCH_EITHER(gpu, gpu->dims->delta_gate == MR_DELTA_GATE_SIGMOID, delta_step, delta_step_silu,
                     "DeltaNet", step.value_heads, rows,
                     sizeof(float[MR_K_UPDATES]) + rows * sizeof(float[MR_K_DELTA_FLOATS]), step);
    hc_post_norm(gpu, "DeltaNet out", &dense->out);
}

static void attention(mr_gpu *gpu, uint32_t layer) {
    const mr_dense_layer *dense = &gpu->dense.layers[layer];
    mr_decode_matvec_batch(gpu, "attention in", &dense->in, gpu->decode.input);
    mr_k_attention a = mr_gpu_attention_arguments(gpu, layer);
    a.partial = gpu->decode.attention_partial;
    a.out = inner_rows(gpu, &dense->out);

    a.splits = MR_K_ATTEND_SPLITS;
    a.row_count = gpu->batch->rows;
    a.tile_rows = 1; /* the rows may be of different sequences */
    a.score_stride = mr_score_stride(gpu->max_context);
    mr_gpu_prepare_attention(gpu, &a);
    if (a.index_heads && gpu->max_context / MR_INDEX_BLOCK > a.index_blocks)
        mr_gpu_select_blocks(gpu, &a,
                             MR_MIN(mr_blocks(gpu->max_context, MR_K_PAGE), 2 * gpu->info->multiprocessors));
    mr_gpu_attend(gpu, &a);
    MR_LAUNCH(gpu, attention_merge, "attention merge", a.heads, a.row_count, 0, a);
    hc_post_norm(gpu, "attention out", &dense->out);
}

static void dense_ffn(mr_gpu *gpu, const mr_dense_layer *dense) {
    mr_decode_matvec_batch(gpu, "FFN in", &dense->moe, gpu->decode.input);
    const mr_k_swiglu_decode a = {
        .gate = gpu->buffers->projected,
        .up = gpu->buffers->projected + sizeof(float) * dense->moe.columns[MR_FFN_UP],
        .in_stride = dense->moe.columns[dense->moe.count],
        .width = gpu->dims->shared_width,
        .out = inner_rows(gpu, &dense->shared_down),
    };
    MR_LAUNCH(gpu, swiglu_decode, "FFN activation", mr_blocks(a.out.stride / 8, MR_K_BLOCK_THREADS),
              gpu->batch->rows, 0, a);
    hc_post_norm(gpu, "FFN out", &dense->shared_down);
}

static void moe(mr_gpu *gpu, uint32_t layer) {
    if (gpu->dims->experts)
        mr_decode_moe(gpu, layer);
    else
        dense_ffn(gpu, &gpu->dense.layers[layer]);
}

/* They are written straight to RAM, so that crossing PCIe overlaps making them. */
void mr_decode_logits(mr_gpu *gpu, mr_address streams, uint32_t rows) {
    mix(gpu, gpu->batch->draft ? &gpu->dense.mtp_output_hc : &gpu->dense.output_hc, streams, rows);
    mr_decode_matvec(gpu, "logits", gpu->batch->draft ? &gpu->dense.mtp_output : &gpu->dense.output,
                     (mr_k_matvec){.in = gpu->decode.input,
                                   .out = gpu->host_address + gpu->host_layout.logits,
                                   .out_stride = gpu->dims->vocabulary,
                                   .rows = rows});
}

/* The host gets its report first, and plans the next pass while the logits are made. */
static void logits(mr_gpu *gpu) {
    uint32_t rows = gpu->batch->rows;
    mr_k_copy report = {
        .to = gpu->host_address + gpu->host_layout.report,
        .from = gpu->decode.report,
        .count = (uint32_t)(mr_lay_out_report(gpu->dims, rows, 0).end / 16),
        .flag = gpu->host_address + gpu->host_layout.mailbox + offsetof(mr_k_mailbox, posted),
        .flag_value = gpu->inputs.params + offsetof(mr_k_pass_params, end_seq_no),
    };
    MR_LAUNCH(gpu, copy_buffer, "to the host", 1, 1, 0, report);
    gpu->reported = true;
    if (mr_has_next_stage(gpu->backend.weights))
        mr_gpu_send_streams(gpu);
    if (gpu->batch->draft)
        mr_gpu_mtp_save_streams(gpu);
    if (gpu->batch->logit_count)
        mr_decode_logits(gpu, gpu->buffers->streams, rows);
}

const mr_pass_ops mr_decode_ops = {mr_gpu_embed, ngram, read_streams, delta, attention, moe, logits};
