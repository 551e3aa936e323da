/* The operations of a prompt. Each leaves the streams normalised for the next `read`, except in a sibling,
 * whose `read` does nothing else. */
#include "backend/gpu/pass.h"
#include "device/watchdog.h"

enum { FLAT_WARPS = MR_K_BLOCK_THREADS / 32 };

static void hc_post_norm(mr_gpu *gpu, mr_k_hc_post write) {
    write.streams = gpu->buffers->streams;
    write.normed = gpu->prefill.normed;
    write.inject = write.y ? gpu->buffers->inject : 0;
    write.hidden_size = gpu->dims->hidden_size;
    write.stride = gpu->stride;
    write.epsilon = gpu->dims->epsilon;
    const uint32_t parts = mr_has_hc(gpu->dims) ? 1 : mr_blocks(gpu->stride / 8, MR_K_BLOCK_THREADS);
    MR_LAUNCH_EITHER(gpu, mr_has_hc(gpu->dims), hc_post_norm, residual_add,
                     write.results ? "experts' sum" : "writing streams", gpu->batch->rows, parts,
                     sizeof(float[MR_HC_STREAMS][MR_K_HC_POST_THREADS / 32]), write);
}

void mr_prefill_normalise(mr_gpu *gpu) {
    if (mr_has_hc(gpu->dims))
        hc_post_norm(gpu, (mr_k_hc_post){0});
}

/* R += w (out . inner) */
static void project_out(mr_gpu *gpu, const char *label, const mr_projection *out) {
    uint32_t slices = mr_prefill_split_k(gpu, gpu->stride, out->matrices[0].cols, gpu->prefill.slice_columns);
    mr_prefill_linear(gpu, label, out, gpu->prefill.normed, gpu->prefill.y, slices);
    hc_post_norm(gpu, (mr_k_hc_post){.y = gpu->prefill.y, .slices = slices});
}

static void embed(mr_gpu *gpu) {
    mr_gpu_embed(gpu);
    mr_prefill_normalise(gpu);
}

static void ngram(mr_gpu *gpu) {
    mr_gpu_unpack_ngram(gpu, (mr_k_dequantize_rows){.x16 = gpu->prefill.normed});
    mr_prefill_linear(gpu, "n-gram projection", &gpu->dense.ngram, gpu->prefill.normed,
                      gpu->buffers->projected, 1);
    mr_gpu_add_ngram(gpu);
    mr_prefill_normalise(gpu);
}

static void read_streams(mr_gpu *gpu, const mr_dense_hc *mixer) {
    const mr_prefill_layout *buffers = &gpu->prefill;
    if (!mr_has_hc(gpu->dims)) {
        mr_gpu_norm(gpu, mixer, gpu->batch->rows,
                    (mr_k_norm){.streams = buffers->common.streams,
                                .weights = buffers->common.inject,
                                .x16 = buffers->input});
        return;
    }
    const mr_projection *down = &mixer->down;
    uint32_t wide = MR_HC_STREAMS * gpu->stride, width = gpu->dims->hidden_size;
    mr_k_hc_activate activate = {
        .partial = buffers->common.hc_partial,
        .hidden = buffers->hc_hidden,
        .weights = buffers->common.inject,
        .slices = mr_prefill_split_k(gpu, down->columns[down->count], wide, buffers->slice_columns),
        .rows = gpu->batch->rows,
        .columns = down->columns[down->count],
        .stride = down->columns[MR_HC_INJECT],
    };
    mr_prefill_dequantize(gpu, down,
                          (mr_k_dequantize){.stride = wide, .norm = mixer->norm, .hidden_size = width});
    mr_prefill_gemm(
        gpu, "mixer down",
        (mr_k_gemm){
            .in = buffers->normed, .out = activate.partial, .columns = activate.columns, .stride = wide},
        activate.slices);
    MR_LAUNCH(gpu, hc_activate, "mixer activation",
              mr_blocks((uint64_t)activate.rows * (activate.stride / 8 + 1), MR_K_BLOCK_THREADS), 1, 0,
              activate);

    mr_prefill_dequantize(
        gpu, &mixer->up, (mr_k_dequantize){.stride = activate.stride, .interleave = 1, .hidden_size = width});
    mr_prefill_gemm(gpu, "mixer up",
                    (mr_k_gemm){.in = activate.hidden,
                                .columns = wide,
                                .stride = activate.stride,

                                .normed = buffers->normed,
                                .norm = mixer->norm,
                                .mixed = buffers->input},
                    1);
}

static void delta(mr_gpu *gpu, uint32_t layer) {
    const mr_dense_layer *dense = &gpu->dense.layers[layer];
    const mr_batch *batch = gpu->batch;
    mr_prefill_linear(gpu, "DeltaNet in", &dense->in, gpu->prefill.input, gpu->buffers->projected, 1);
    mr_k_delta a = mr_gpu_delta_arguments(gpu, layer);
    a.mixed = gpu->prefill.convolved;
    a.gates = gpu->prefill.gates;
    a.x16 = gpu->prefill.normed;
    MR_LAUNCH(gpu, delta_prepare, "DeltaNet convolution", batch->rows,
              mr_blocks(a.key_heads + a.value_heads, FLAT_WARPS), 0, a);
    for (uint32_t i = 0; i < batch->segment_count; i++) {
        a.first_row = batch->segments[i].first_row;
        MR_LAUNCH(gpu, delta_scan, "DeltaNet", a.value_heads, MR_K_DELTA_THREADS / MR_K_SCAN_THREADS,
                  sizeof(float[2][MR_K_SCAN_TOKENS][MR_K_SCAN_FLOATS]), a);
    }
    MR_LAUNCH_EITHER(gpu, gpu->dims->delta_gate == MR_DELTA_GATE_SIGMOID, delta_finish, delta_finish_silu,
                     "DeltaNet gate", batch->rows, mr_blocks(a.value_heads, FLAT_WARPS), 0, a);
    project_out(gpu, "DeltaNet out", &dense->out);
}

/* The rows of a segment that select, as many at a time as the scores have room for. */
static void indexer_top_k(mr_gpu *gpu, mr_k_attention a, const mr_segment *segment) {
    uint32_t first_selecting = (a.index_blocks + 1) * MR_INDEX_BLOCK - 1,
             end = segment->position + segment->rows;
    a.tile_rows = MR_K_SCORE_ROWS;
    a.score_stride = mr_score_stride(end);
    uint32_t most = (uint32_t)(gpu->buffers->score_floats / a.score_stride);
    for (uint32_t position = MR_MAX(segment->position, first_selecting); position < end; position += most) {
        a.first_row = segment->first_row + position - segment->position;
        a.row_count = MR_MIN(most, end - position);
        uint32_t to_fill = mr_blocks(8ULL * gpu->info->multiprocessors, mr_blocks(a.row_count, a.tile_rows));
        mr_gpu_select_blocks(gpu, &a, MR_MIN(mr_blocks(end, MR_K_PAGE), to_fill));
    }
}

static void attend_densely(mr_gpu *gpu, const mr_k_attention *a) {
    const mr_grid grid = {mr_blocks((uint64_t)a->row_count * (a->heads / a->kv_heads), MR_K_DENSE_QUERIES),
                          a->kv_heads, 1};
    const mr_kernel_id kernel =
        a->kv_bytes == MR_K_F16_KV_BYTES ? MR_KERNEL_attention_dense_f16 : MR_KERNEL_attention_dense_int8;
    mr_gpu_launch(gpu, gpu->kernels[kernel], "attention", grid, MR_K_DENSE_SHARED, a, sizeof *a);
}

/* Segment by segment, because they take turns in the room for staged cells. */
static void attend(mr_gpu *gpu, mr_k_attention a, const mr_segment *segment) {
    const uint32_t pages = (uint32_t)(mr_gpu_staged_kv_bytes(gpu, segment) / gpu->state.layer_kv_bytes);
    a.first_row = segment->first_row;
    a.row_count = segment->rows;
    if (pages) {
        a.staged = gpu->prefill.staged_kv;
        MR_LAUNCH(gpu, stage_kv, "K/V from RAM", pages, MR_K_STAGE_PARTS, 0, a);
    }
    const uint64_t cells = MR_MIN(segment->position + segment->rows,
                                  a.index_heads ? (a.index_blocks + 1) * MR_INDEX_BLOCK : UINT32_MAX);
    const uint32_t most = mr_watchdog_rows(gpu->info, 4 * cells * a.heads * MR_HEAD, 8);
    for (uint32_t left = segment->rows; left; left -= a.row_count, a.first_row += a.row_count) {
        a.row_count = MR_MIN(most, left);
        (a.index_heads ? mr_gpu_attend : attend_densely)(gpu, &a);
    }
}

static void attention(mr_gpu *gpu, uint32_t layer) {
    const mr_dense_layer *dense = &gpu->dense.layers[layer];
    mr_prefill_linear(gpu, "attention in", &dense->in, gpu->prefill.input, gpu->buffers->projected, 1);
    mr_k_attention a = mr_gpu_attention_arguments(gpu, layer);
    a.x16 = gpu->prefill.normed;
    a.splits = 1;
    mr_gpu_prepare_attention(gpu, &a);
    for (uint32_t i = 0; a.index_heads && i < gpu->batch->segment_count; i++)
        indexer_top_k(gpu, a, &gpu->batch->segments[i]);
    for (uint32_t i = 0; i < gpu->batch->segment_count; i++)
        attend(gpu, a, &gpu->batch->segments[i]);
    project_out(gpu, "attention out", &dense->out);
}

static void dense_ffn(mr_gpu *gpu, const mr_dense_layer *dense) {
    mr_prefill_linear(gpu, "FFN in", &dense->moe, gpu->prefill.input, gpu->buffers->projected, 1);
    mr_prefill_swiglu(gpu, &dense->moe, MR_FFN_GATE, gpu->prefill.normed);
    project_out(gpu, "FFN out", &dense->shared_down);
}

static void moe(mr_gpu *gpu, uint32_t layer) {
    if (!gpu->dims->experts) {
        dense_ffn(gpu, &gpu->dense.layers[layer]);
        return;
    }
    mr_k_hc_post sum = mr_prefill_moe(gpu, layer);
    if (gpu->failure.status == MORAINE_OK)
        hc_post_norm(gpu, sum);
}

/* Few rows ask, so the decode kernels serve, on as many neighbours at a time as they take. */
static void logits(mr_gpu *gpu) {
    if (mr_has_next_stage(gpu->backend.weights))
        mr_gpu_send_streams(gpu);
    const uint32_t *wanted = gpu->batch->logit_rows, *end = wanted + gpu->batch->logit_count;
    while (wanted < end && gpu->failure.status == MORAINE_OK) {
        uint32_t count = 1;
        while (wanted + count < end && wanted[count] - wanted[0] < MR_DECODE_ROWS)
            count++;
        mr_decode_logits(
            gpu, gpu->buffers->streams + sizeof(float) * wanted[0] * gpu->dims->hc_count * gpu->stride,
            wanted[count - 1] - wanted[0] + 1);
        mr_gpu_deliver_logits(gpu, wanted, count, wanted[0]);
        wanted += count;
    }
}

const mr_pass_ops mr_prefill_ops = {embed, ngram, read_streams, delta, attention, moe, logits};
