/* The MTP (multi-token prediction) layer, which proposes the drafts of speculative decoding. It is an
 * attention layer with a MoE, and this file has what it needs beyond that, in decode and in prefill. With H
 * the final streams of the previous token, its input is
 *
 *   R[c] = eh_proj . concat(rmsnorm(embedding), rmsnorm(H)[c])    [hc_count][hidden_size]
 *
 * A main pass only stores the layer's keys and values. A draft pass runs all of it. */
#include "backend/gpu/ops.h"

static mr_k_mtp_input input_arguments(mr_gpu *gpu) {
    return (mr_k_mtp_input){
        .rows = gpu->pass.inputs.rows,
        .embeddings = mr_gpu_embeddings(gpu),
        .streams = gpu->pass.buffers->streams,
        .norm = gpu->dense.mtp_input_norm,
        .output_norms = {gpu->dense.output_hc.norm, gpu->dense.mtp_output_hc.norm},
        .stream_count = gpu->dims->hc_count,
        .history = gpu->state.histories[MR_LAST_STREAMS].at,
        .drafted = gpu->state.mtp_streams,
        .draft = gpu->pass.batch->draft,
        .epsilon = gpu->dims->epsilon,
    };
}

/* Each stream is a row of the matvec, so there may be more rows than one launch takes. */
static void project_decode(mr_gpu *gpu, uint32_t inputs) {
    for (uint32_t done = 0; done < inputs; done += MR_DECODE_ROWS) {
        mr_k_activations in = gpu->decode.mtp_input;
        const uint64_t skipped = (uint64_t)done * in.stride;
        in.values += skipped * sizeof(float);
        in.codes += skipped;
        in.groups += skipped / MR_K_GROUP * sizeof(mr_k_group);
        mr_decode_matvec(gpu, "MTP projection", &gpu->dense.mtp_input,
                         (mr_k_matvec){.in = in,
                                       .out = gpu->pass.buffers->streams + sizeof(float) * done * gpu->stride,
                                       .out_stride = gpu->stride,
                                       .rows = MR_MIN(MR_DECODE_ROWS, inputs - done)});
    }
}

static void project_prefill(mr_gpu *gpu, uint32_t inputs) {
    mr_prefill_project(gpu, "MTP projection", &gpu->dense.mtp_input, gpu->pass.prefill.mtp_input, inputs,
                       gpu->pass.buffers->streams, 1);
    mr_prefill_normalise(gpu);
}

void mr_gpu_mtp_input(mr_gpu *gpu) {
    const bool prefill = gpu->pass.mode == MR_PASS_PREFILL;
    mr_k_mtp_input input = input_arguments(gpu);
    input.out = gpu->decode.mtp_input;
    input.x16 = prefill ? gpu->pass.prefill.mtp_input : 0;
    MR_LAUNCH_EITHER(&gpu->kernels, mr_has_hc(gpu->dims), mtp_input_hc, mtp_input_single, "MTP input",
                     gpu->pass.batch->rows, input.stream_count,
                     (MR_K_MTP_SUMS + mr_padded(2 * gpu->dims->hidden_size)) * sizeof(float), input);
    (prefill ? project_prefill : project_decode)(gpu, gpu->pass.batch->rows * input.stream_count);
}

void mr_gpu_mtp_store_kv(mr_gpu *gpu) {
    const mr_projection *all = &gpu->dense.layers[gpu->dims->layers].in;
    const mr_k_matrix key = all->matrices[MR_ATTENTION_K], value = all->matrices[MR_ATTENTION_V];
    const mr_projection kv = {2, {key, value}, {0, key.rows, key.rows + value.rows}, all->end};
    if (gpu->pass.mode == MR_PASS_PREFILL)
        mr_prefill_linear(gpu, "MTP KV", &kv, gpu->pass.prefill.input, gpu->pass.buffers->projected, 1);
    else
        mr_decode_matvec_batch(gpu, "MTP KV", &kv, gpu->decode.input);

    mr_k_attention a = mr_gpu_attention_arguments(gpu, gpu->dims->layers);
    a.heads = a.k_column = 0;
    a.v_column = kv.columns[1];
    a.projected_stride = kv.columns[2];
    mr_gpu_rope_store_kv(gpu, &a);
}

void mr_gpu_mtp_save_streams(mr_gpu *gpu) {
    const mr_k_mtp_input input = input_arguments(gpu);
    MR_LAUNCH(&gpu->kernels, mtp_save_hidden, "MTP input", gpu->pass.batch->rows, input.stream_count, 0,
              input);
}
