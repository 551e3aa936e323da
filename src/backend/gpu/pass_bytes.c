/* What a decode or draft pass reads from VRAM, for benchmarks. Where bandwidth is low, those bytes are its
 * time. Activations and the norms' vectors, which stay in L2 or are small, are left out. */
#include "backend/gpu/ops.h"

/* Of the matrices from `first` to before `end`, as they lie in VRAM. */
static uint64_t matrices_bytes(const mr_projection *projection, uint32_t first, uint32_t end) {
    return (end < projection->count ? projection->matrices[end].data : projection->end) -
           projection->matrices[first].data;
}

static uint64_t projection_bytes(const mr_projection *projection) {
    return projection->count ? matrices_bytes(projection, 0, projection->count) : 0;
}

static uint64_t hc_bytes(const mr_dense_hc *hc) {
    return projection_bytes(&hc->down) + projection_bytes(&hc->up);
}

/* Each row reads the keys and values that it attends to, and the indexer's keys if it has to choose. */
static uint64_t attention_bytes(const mr_gpu *gpu, uint32_t layer) {
    const mr_dims *dims = gpu->dims;
    const mr_batch *batch = gpu->pass.batch;
    const bool sparse = gpu->backend.weights->layers[layer].attention.sparse;
    const uint64_t most = sparse                  ? (uint64_t)dims->index_blocks * MR_INDEX_BLOCK
                          : layer == dims->layers ? MR_MTP_WINDOW
                                                  : UINT32_MAX;
    uint64_t bytes = 0;
    for (const mr_segment *s = batch->segments; s < batch->segments + batch->segment_count; s++) {
        for (uint64_t tokens = s->position + 1; tokens <= s->position + s->rows; tokens++) {
            bytes += MR_MIN(tokens, most) * dims->kv_heads * gpu->state.kv_bytes;
            bytes += sparse && tokens > most ? tokens * gpu->state.layer_key_bytes / MR_K_PAGE : 0;
        }
    }
    return bytes;
}

static uint64_t layer_bytes(const mr_gpu *gpu, uint32_t layer) {
    const mr_dense_layer *dense = &gpu->dense.layers[layer];
    return hc_bytes(&dense->hc[MR_BEFORE_ATTENTION]) + projection_bytes(&dense->in) +
           (gpu->backend.weights->layers[layer].attends ? attention_bytes(gpu, layer) : 0) +
           projection_bytes(&dense->out) + hc_bytes(&dense->hc[MR_BEFORE_MOE]) +
           projection_bytes(&dense->moe) + projection_bytes(&dense->shared_down);
}

static uint64_t draft_bytes(const mr_gpu *gpu) {
    const mr_dense *dense = &gpu->dense;
    const uint64_t layer = projection_bytes(&dense->mtp_input) + layer_bytes(gpu, gpu->dims->layers);
    if (!gpu->pass.batch->logit_count)
        return layer;
    const uint32_t head_rows = dense->mtp_output.matrices[0].rows;
    uint64_t rows = 0;
    for (mr_token_range range = {0}; mr_slices_next_range(gpu->pass.batch->skipped, head_rows, &range);)
        rows += range.end - range.first;
    return layer + hc_bytes(&dense->mtp_output_hc) + projection_bytes(&dense->mtp_output) * rows / head_rows;
}

uint64_t mr_gpu_pass_bytes(const mr_gpu *gpu) {
    const mr_dense *dense = &gpu->dense;
    const mr_batch *batch = gpu->pass.batch;
    if (batch->draft)
        return draft_bytes(gpu);
    /* DeltaNet's state is also written, which costs as much. */
    uint64_t bytes = projection_bytes(&dense->ngram) + 2ULL * batch->segment_count * gpu->state.matrix_bytes;
    for (uint32_t layer = 0; layer < gpu->dims->layers; layer++)
        bytes += layer_bytes(gpu, layer);
    if (batch->logit_count)
        bytes += hc_bytes(&dense->output_hc) + projection_bytes(&dense->output);
    if (gpu->dims->mtp_layers) {
        const mr_dense_layer *mtp = &dense->layers[gpu->dims->layers];
        bytes += projection_bytes(&dense->mtp_input) + hc_bytes(&mtp->hc[MR_BEFORE_ATTENTION]) +
                 matrices_bytes(&mtp->in, MR_ATTENTION_K, MR_ATTENTION_V + 1);
    }
    return bytes;
}
