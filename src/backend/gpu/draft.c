/* What the draft layer does beyond an attention layer, in either kind of pass. */
#include "backend/gpu/pass.h"

static mr_k_join join_arguments(mr_gpu *gpu) {
    return (mr_k_join){
        .rows = gpu->inputs.rows,
        .embeddings = mr_gpu_embeddings(gpu),
        .streams = gpu->buffers->streams,
        .norm = gpu->dense.join_norm,
        .output_norms = {gpu->dense.output_mixer.norm, gpu->dense.draft_mixer.norm},
        .stream_count = mr_streams(gpu->dims),
        .history = gpu->state.histories[MR_LAST_STREAMS].at,
        .drafted = gpu->state.drafted,
        .draft = gpu->batch->draft,
        .epsilon = gpu->dims->epsilon,
    };
}

/* Each stream is a row of the product, so there may be more than the decode kernels take at once. */
static void multiply_few(mr_gpu *gpu, uint32_t inputs) {
    for (uint32_t done = 0; done < inputs; done += MR_DECODE_ROWS) {
        mr_k_vectors in = gpu->decode.joined;
        const uint64_t skipped = (uint64_t)done * in.stride;
        in.values += skipped * sizeof(float);
        in.codes += skipped;
        in.groups += skipped / MR_K_GROUP * sizeof(mr_k_group);
        mr_decode_project(gpu, "draft join", &gpu->dense.join,
                          (mr_k_project){.in = in,
                                         .out = gpu->buffers->streams + sizeof(float) * done * gpu->stride,
                                         .out_stride = gpu->stride,
                                         .rows = MR_MIN(MR_DECODE_ROWS, inputs - done)});
    }
}

static void multiply_many(mr_gpu *gpu, uint32_t inputs) {
    const uint32_t stride = mr_padded(2 * gpu->dims->width);
    mr_prompt_expand(gpu, &gpu->dense.join, (mr_k_expand){.stride = stride});
    mr_prompt_multiply(gpu, "draft join",
                       (mr_k_gemm){.in = gpu->prompt.joined,
                                   .out = gpu->buffers->streams,
                                   .rows = inputs,
                                   .columns = gpu->stride,
                                   .stride = stride},
                       1);
    mr_prompt_normalise(gpu);
}

void mr_gpu_join(mr_gpu *gpu) {
    const bool prompt = gpu->mode == MR_PASS_PROMPT;
    mr_k_join join = join_arguments(gpu);
    join.out = gpu->decode.joined;
    join.shorts = prompt ? gpu->prompt.joined : 0;
    MR_LAUNCH_TWIN(gpu, join_inputs, join_one, "draft inputs", gpu->batch->rows, join.stream_count,
                   (MR_K_JOIN_SUMS + mr_padded(2 * gpu->dims->width)) * sizeof(float), join);
    (prompt ? multiply_many : multiply_few)(gpu, gpu->batch->rows * join.stream_count);
}

void mr_gpu_store_cells(mr_gpu *gpu) {
    const mr_projection *all = &gpu->dense.layers[gpu->dims->layers].in;
    const mr_k_matrix key = all->matrices[MR_ATTENTION_K], value = all->matrices[MR_ATTENTION_V];
    const mr_projection cells = {2, {key, value}, {0, key.rows, key.rows + value.rows}, all->end};
    if (gpu->mode == MR_PASS_PROMPT)
        mr_prompt_project(gpu, "draft cells", &cells, gpu->prompt.input, gpu->buffers->projected, 1);
    else
        mr_decode_project_batch(gpu, "draft cells", &cells, gpu->decode.input);

    mr_k_attention a = mr_gpu_attention_arguments(gpu, gpu->dims->layers);
    a.heads = a.k_column = 0;
    a.v_column = cells.columns[1];
    a.projected_stride = cells.columns[2];
    mr_gpu_prepare_attention(gpu, &a);
}

void mr_gpu_keep_streams(mr_gpu *gpu) {
    const mr_k_join join = join_arguments(gpu);
    MR_LAUNCH(gpu, keep_streams, "draft inputs", gpu->batch->rows, join.stream_count, 0, join);
}
