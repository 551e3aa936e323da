/* The operations of a prefill pass, which has more than MR_DECODE_ROWS rows and is bound by arithmetic.
 * Activations are 16-bit (x16) between operations, and int8 for a GEMM with quantised weights. */
#include "backend/gpu/ops.h"
#include "device/watchdog.h"

/* R += w (out . inner), where `normed` holds the inner rows. */
static void project_out(mr_gpu *gpu, const char *label, const mr_projection *out) {
    uint32_t slices = mr_prefill_slices(gpu, out, gpu->pass.prefill.slice_columns);
    mr_prefill_linear(gpu, label, out, gpu->pass.prefill.normed, gpu->pass.prefill.y, slices);
    mr_prefill_hc_post(gpu, (mr_k_hc_post){.y = gpu->pass.prefill.y, .slices = slices});
}

static void embed(mr_gpu *gpu) {
    mr_gpu_embed(gpu);
    mr_prefill_normalise(gpu);
}

static void ngram(mr_gpu *gpu) {
    mr_gpu_dequantize_ngram(gpu, (mr_k_dequantize_rows){.x16 = gpu->pass.prefill.normed});
    mr_prefill_linear(gpu, "n-gram projection", &gpu->dense.ngram, gpu->pass.prefill.normed,
                      gpu->pass.buffers->projected, 1);
    mr_gpu_add_ngram(gpu);
    mr_prefill_normalise(gpu);
}

static void delta(mr_gpu *gpu, uint32_t layer) {
    const mr_dense_layer *dense = &gpu->dense.layers[layer];
    const mr_batch *batch = gpu->pass.batch;
    mr_prefill_linear(gpu, "DeltaNet in", &dense->in, gpu->pass.prefill.input, gpu->pass.buffers->projected,
                      1);
    mr_k_delta a = mr_gpu_delta_arguments(gpu, layer);
    a.chunks = gpu->pass.prefill.delta_chunks;
    a.x16 = gpu->pass.prefill.normed;
    const bool sigmoid = gpu->dims->delta_gate == MR_DELTA_GATE_SIGMOID;
    for (const mr_segment *segment = batch->segments; segment < batch->segments + batch->segment_count;
         segment++) {
        a.first_row = segment->first_row;
        a.row_count = segment->rows - segment->speculative;
        MR_LAUNCH(&gpu->kernels, delta_prepare, "DeltaNet convolution",
                  mr_blocks(a.row_count, MR_K_DELTA_CHUNK), a.key_heads + mr_blocks(a.value_heads, 2),
                  MR_K_PREPARE_SHARED, a);
        MR_LAUNCH_EITHER(&gpu->kernels, sigmoid, delta_scan, delta_scan_silu, "DeltaNet", a.value_heads, 1,
                         MR_K_SCAN_SHARED, a);
        a.first_row += a.row_count;
        a.row_count = segment->speculative;
        if (a.row_count)
            MR_LAUNCH_EITHER(&gpu->kernels, sigmoid, delta_speculate, delta_speculate_silu, "DeltaNet",
                             a.value_heads, 1, mr_delta_step_shared(a.row_count), a);
    }
    project_out(gpu, "DeltaNet out", &dense->out);
}

/* The indexer, for the rows that have more blocks than they may attend to. It takes as many rows at a time as
 * the buffer of scores holds. */
static void select_blocks(mr_gpu *gpu, mr_k_attention a, const mr_segment *segment) {
    uint32_t first_selecting = (a.index_blocks + 1) * MR_INDEX_BLOCK - 1,
             end = segment->position + segment->rows;
    a.tile_rows = MR_K_SCORE_ROWS;
    a.score_stride = mr_score_stride(end);
    uint32_t max_rows = (uint32_t)(gpu->pass.buffers->score_floats / a.score_stride);
    for (uint32_t position = MR_MAX(segment->position, first_selecting); position < end;
         position += max_rows) {
        a.first_row = segment->first_row + position - segment->position;
        a.row_count = MR_MIN(max_rows, end - position);
        uint32_t to_fill = mr_blocks(8ULL * gpu->info->multiprocessors, mr_blocks(a.row_count, a.tile_rows));
        mr_gpu_select_blocks(gpu, &a, MR_MIN(mr_blocks(end, MR_K_PAGE), to_fill));
    }
}

static void attend_dense(mr_gpu *gpu, const mr_k_attention *a) {
    const mr_grid grid = {mr_blocks((uint64_t)a->row_count * (a->heads / a->kv_heads), MR_K_DENSE_QUERIES),
                          a->kv_heads, 1};
    const mr_kernel_id kernel =
        a->kv_bytes == MR_K_F16_KV_BYTES ? MR_KERNEL_attention_dense_f16 : MR_KERNEL_attention_dense_int8;
    mr_launch(&gpu->kernels, gpu->kernels.by_id[kernel], "attention", grid, MR_K_DENSE_SHARED, a, sizeof *a);
}

/* How many of a segment's first rows take the dense kernel. With an indexer, that pays only where they make
 * enough blocks to keep the GPU busy. */
static uint32_t dense_rows(const mr_gpu *gpu, const mr_k_attention *a, const mr_segment *segment) {
    if (!a->index_heads)
        return segment->rows;
    const uint32_t end = mr_masked_tokens(gpu->dims);
    const uint32_t rows = MR_MIN(segment->rows, end - MR_MIN(end, segment->position));
    return 2ULL * rows * a->heads / MR_K_DENSE_QUERIES >= gpu->info->multiprocessors ? rows : 0;
}

/* Launches `kernel` for `rows` rows of at most `keys` keys, in parts that the watchdog allows. */
static void attend_rows(mr_gpu *gpu, mr_k_attention *a, uint32_t rows, uint64_t keys,
                        void (*kernel)(mr_gpu *, const mr_k_attention *)) {
    const uint32_t max_rows = mr_watchdog_rows(gpu->info, 4 * keys * a->heads * MR_HEAD, 8);
    for (uint32_t left = rows; left; left -= a->row_count, a->first_row += a->row_count) {
        a->row_count = MR_MIN(max_rows, left);
        kernel(gpu, a);
    }
}

/* One segment at a time, because all share the buffer for KV staged from RAM. */
static void attend(mr_gpu *gpu, mr_k_attention a, const mr_segment *segment) {
    const uint32_t dense = dense_rows(gpu, &a, segment);
    a.masks = dense ? gpu->pass.prefill.block_masks : 0;
    a.mask_words = mr_mask_words(gpu->dims);
    if (a.index_heads)
        select_blocks(gpu, a, segment);
    const uint32_t pages =
        (uint32_t)(mr_kv_staged_bytes(&gpu->kv_pages, gpu->dims, segment) / gpu->state.layer_kv_bytes);
    a.first_row = segment->first_row;
    if (pages) {
        a.staged = gpu->pass.prefill.staged_kv;
        MR_LAUNCH(&gpu->kernels, stage_kv, "KV from RAM", pages, MR_K_STAGE_PARTS, 0, a);
    }
    const uint32_t end = segment->position + segment->rows;
    if (dense)
        attend_rows(gpu, &a, dense, segment->position + dense, attend_dense);
    if (dense < segment->rows)
        attend_rows(gpu, &a, segment->rows - dense, MR_MIN(end, (a.index_blocks + 1) * MR_INDEX_BLOCK),
                    mr_gpu_attend);
}

static void attention(mr_gpu *gpu, uint32_t layer) {
    const mr_dense_layer *dense = &gpu->dense.layers[layer];
    mr_prefill_linear(gpu, "attention QKV", &dense->in, gpu->pass.prefill.input, gpu->pass.buffers->projected,
                      1);
    mr_k_attention a = mr_gpu_attention_arguments(gpu, layer);
    a.x16 = gpu->pass.prefill.normed;
    a.splits = 1;
    mr_gpu_rope_store_kv(gpu, &a);
    for (uint32_t i = 0; i < gpu->pass.batch->segment_count; i++)
        attend(gpu, a, &gpu->pass.batch->segments[i]);
    project_out(gpu, "attention out", &dense->out);
}

static void dense_ffn(mr_gpu *gpu, const mr_dense_layer *dense) {
    mr_prefill_linear(gpu, "FFN gate, up", &dense->moe, gpu->pass.prefill.input, gpu->pass.buffers->projected,
                      1);
    mr_prefill_swiglu(gpu, &dense->moe, MR_FFN_GATE, gpu->pass.prefill.normed);
    project_out(gpu, "FFN down", &dense->shared_down);
}

static void moe(mr_gpu *gpu, uint32_t layer) {
    if (!gpu->dims->experts) {
        dense_ffn(gpu, &gpu->dense.layers[layer]);
        return;
    }
    mr_k_hc_post sum = mr_prefill_moe(gpu, layer);
    if (gpu->pass.failure.status == MORAINE_OK)
        mr_prefill_hc_post(gpu, sum);
}

/* Few rows need logits, so the decode kernels make them, for up to MR_DECODE_ROWS adjacent rows at a time. */
static void logits(mr_gpu *gpu) {
    if (mr_has_next_stage(gpu->backend.weights))
        mr_gpu_send_streams(gpu);
    const uint32_t *wanted = gpu->pass.batch->logit_rows, *end = wanted + gpu->pass.batch->logit_count;
    while (wanted < end && gpu->pass.failure.status == MORAINE_OK) {
        uint32_t count = 1;
        while (wanted + count < end && wanted[count] - wanted[0] < MR_DECODE_ROWS)
            count++;
        mr_decode_logits(
            gpu, gpu->pass.buffers->streams + sizeof(float) * wanted[0] * gpu->dims->hc_count * gpu->stride,
            wanted[count - 1] - wanted[0] + 1);
        mr_gpu_deliver_logits(gpu, wanted, count, wanted[0]);
        wanted += count;
    }
}

const mr_pass_ops mr_prefill_ops = {embed, ngram, mr_prefill_hc_pre, delta, attention, moe, logits};
