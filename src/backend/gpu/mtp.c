/* What the draft layer does beyond an attention layer, in either kind of pass. */
#include "backend/gpu/pass.h"

static mr_k_mtp_input join_arguments(mr_gpu *gpu) {
    return (mr_k_mtp_input){
        .rows = gpu->inputs.rows,
        .embeddings = mr_gpu_embeddings(gpu),
        .streams = gpu->buffers->streams,
        .norm = gpu->dense.mtp_input_norm,
        .output_norms = {gpu->dense.output_hc.norm, gpu->dense.mtp_output_hc.norm},
        .stream_count = gpu->dims->hc_count,
        .history = gpu->state.histories[MR_LAST_STREAMS].at,
        .drafted = gpu->state.mtp_streams,
        .draft = gpu->batch->draft,
        .epsilon = gpu->dims->epsilon,
    };
}

/* Each stream is a row of the product, so there may be more than the decode kernels take at once. */
static void multiply_few(mr_gpu *gpu, uint32_t inputs) {
    for (uint32_t done = 0; done < inputs; done += MR_DECODE_ROWS) {
        mr_k_activations in = gpu->decode.mtp_input;
        const uint64_t skipped = (uint64_t)done * in.stride;
        in.values += skipped * sizeof(float);
        in.codes += skipped;
        in.groups += skipped / MR_K_GROUP * sizeof(mr_k_group);
        mr_decode_matvec(gpu, "draft join", &gpu->dense.mtp_input,
                         (mr_k_matvec){.in = in,
                                       .out = gpu->buffers->streams + sizeof(float) * done * gpu->stride,
                                       .out_stride = gpu->stride,
                                       .rows = MR_MIN(MR_DECODE_ROWS, inputs - done)});
    }
}

static void multiply_many(mr_gpu *gpu, uint32_t inputs) {
    const uint32_t stride = mr_padded(2 * gpu->dims->hidden_size);
    mr_prefill_dequantize(gpu, &gpu->dense.mtp_input, (mr_k_dequantize){.stride = stride});
    mr_prefill_gemm(gpu, "draft join",
                    (mr_k_gemm){.in = gpu->prefill.mtp_input,
                                .out = gpu->buffers->streams,
                                .rows = inputs,
                                .columns = gpu->stride,
                                .stride = stride},
                    1);
    mr_prefill_normalise(gpu);
}

void mr_gpu_mtp_input(mr_gpu *gpu) {
    const bool prompt = gpu->mode == MR_PASS_PREFILL;
    mr_k_mtp_input join = join_arguments(gpu);
    join.out = gpu->decode.mtp_input;
    join.x16 = prompt ? gpu->prefill.mtp_input : 0;
    MR_LAUNCH_EITHER(gpu, mr_has_hc(gpu->dims), mtp_input_hc, mtp_input_single, "draft inputs",
                     gpu->batch->rows, join.stream_count,
                     (MR_K_MTP_SUMS + mr_padded(2 * gpu->dims->hidden_size)) * sizeof(float), join);
    (prompt ? multiply_many : multiply_few)(gpu, gpu->batch->rows * join.stream_count);
}

void mr_gpu_mtp_store_kv(mr_gpu *gpu) {
    const mr_projection *all = &gpu->dense.layers[gpu->dims->layers].in;
    const mr_k_matrix key = all->matrices[MR_ATTENTION_K], value = all->matrices[MR_ATTENTION_V];
    const mr_projection cells = {2, {key, value}, {0, key.rows, key.rows + value.rows}, all->end};
    if (gpu->mode == MR_PASS_PREFILL)
        mr_prefill_linear(gpu, "draft cells", &cells, gpu->prefill.input, gpu->buffers->projected, 1);
    else
        mr_decode_matvec_batch(gpu, "draft cells", &cells, gpu->decode.input);

    mr_k_attention a = mr_gpu_attention_arguments(gpu, gpu->dims->layers);
    a.heads = a.k_column = 0;
    a.v_column = cells.columns[1];
    a.projected_stride = cells.columns[2];
    mr_gpu_prepare_attention(gpu, &a);
}

void mr_gpu_mtp_save_streams(mr_gpu *gpu) {
    const mr_k_mtp_input join = join_arguments(gpu);
    MR_LAUNCH(gpu, mtp_save_hidden, "draft inputs", gpu->batch->rows, join.stream_count, 0, join);
}
