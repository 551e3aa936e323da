/* The parts of the embedding, the n-gram table, the DeltaNet and attention that decode and prefill have in
 * common. */
#include "backend/gpu/ops.h"

enum { BLOCK_WARPS = MR_K_BLOCK_THREADS / 32 };

static void dequantize_rows(mr_gpu *gpu, const char *label, mr_k_dequantize_rows dequantize) {
    MR_LAUNCH(&gpu->kernels, dequantize_rows, label, gpu->pass.batch->rows,
              mr_blocks(mr_padded(dequantize.rows.cols) / 8, MR_K_BLOCK_THREADS), 0, dequantize);
}

mr_k_matrix mr_gpu_embeddings(mr_gpu *gpu) {
    const mr_batch *batch = gpu->pass.batch;
    if (!batch->vectors)
        return mr_matrix_at(&gpu->backend.weights->embedding, gpu->pass.inputs.embeddings);
    const uint32_t hidden_size = gpu->dims->hidden_size;
    const mr_matrix floats = {
        .type = MR_F32, .rows = batch->rows, .cols = hidden_size, .row_bytes = hidden_size * sizeof(float)};
    mr_stream_upload(gpu->stream, gpu->pass.buffers->vectors, batch->vectors, mr_matrix_bytes(&floats));
    return mr_matrix_at(&floats, gpu->pass.buffers->vectors);
}

void mr_gpu_embed(mr_gpu *gpu) {
    if (gpu->backend.weights->first_layer) {
        mr_gpu_receive_streams(gpu);
        return;
    }
    dequantize_rows(gpu, "embedding",
                    (mr_k_dequantize_rows){.rows = mr_gpu_embeddings(gpu),
                                           .streams = gpu->pass.buffers->streams,
                                           .stream_count = gpu->dims->hc_count});
}

void mr_gpu_dequantize_ngram(mr_gpu *gpu, mr_k_dequantize_rows dequantize) {
    dequantize.rows = mr_matrix_at(&gpu->backend.weights->ngram.table, gpu->pass.inputs.ngram_rows);
    dequantize.rows.cols *= gpu->dims->ngram_heads;
    dequantize.rows.row_bytes *= gpu->dims->ngram_heads;
    dequantize_rows(gpu, "n-gram rows", dequantize);
}

void mr_gpu_add_ngram(mr_gpu *gpu) {
    const mr_dense *dense = &gpu->dense;
    mr_k_ngram ngram = {
        .rows = gpu->pass.inputs.rows,
        .streams = gpu->pass.buffers->streams,
        .projected = gpu->pass.buffers->projected,
        .key_norm = dense->key_norm,
        .query_norm = dense->query_norm,
        .conv_norm = dense->conv_norm,
        .conv = dense->conv,
        .history = gpu->state.histories[MR_NGRAM_INPUTS].at,
        .hidden_size = gpu->dims->hidden_size,
        .stride = gpu->stride,
        .projected_stride = dense->ngram.columns[dense->ngram.count],
        .value_column = dense->ngram.columns[MR_NGRAM_VALUE],
        .epsilon = gpu->dims->epsilon,
    };
    uint32_t rows = gpu->pass.batch->rows,
             parts = mr_blocks((uint64_t)MR_HC_STREAMS * ngram.hidden_size, MR_K_BLOCK_THREADS);
    MR_LAUNCH(&gpu->kernels, ngram_gate, "n-gram gate", rows, MR_HC_STREAMS, sizeof(float[4][BLOCK_WARPS]),
              ngram);
    MR_LAUNCH(&gpu->kernels, ngram_convolve, "n-gram convolution", rows, parts, 0, ngram);
}

/* The history of the layer whose inputs start at `column`. */
static mr_k_history layer_history(const mr_gpu *gpu, uint32_t column) {
    mr_k_history history = gpu->state.histories[MR_LAYER_INPUTS].at;
    history.offset += column * (uint32_t)sizeof(float);
    return history;
}

mr_k_delta mr_gpu_delta_arguments(const mr_gpu *gpu, uint32_t layer) {
    const mr_dense_layer *dense = &gpu->dense.layers[layer];
    const uint32_t index = gpu->backend.weights->layers[layer].kind_index,
                   head = index * gpu->dims->value_heads;
    return (mr_k_delta){
        .rows = gpu->pass.inputs.rows,
        .projected = gpu->pass.buffers->projected,
        .conv = dense->conv,
        .decay = dense->decay,
        .dt_bias = dense->dt_bias,
        .norm = dense->norm,
        .matrices = gpu->state.matrices + head * (uint32_t)sizeof(float[MR_DELTA_HEAD][MR_DELTA_HEAD]),
        .updates = gpu->state.updates + head * (uint32_t)sizeof(float[MR_K_UPDATES]),
        .history = layer_history(gpu, index * mr_delta_channels(gpu->dims)),
        .projected_stride = dense->in.columns[dense->in.count],
        .gate_column = dense->in.columns[MR_DELTA_GATE],
        .alpha_column = dense->in.columns[MR_DELTA_ALPHA],
        .beta_column = dense->in.columns[MR_DELTA_BETA],
        .key_heads = gpu->dims->key_heads,
        .value_heads = gpu->dims->value_heads,
        .epsilon = gpu->dims->epsilon,
    };
}

mr_k_attention mr_gpu_attention_arguments(const mr_gpu *gpu, uint32_t layer) {
    const mr_layer *source = &gpu->backend.weights->layers[layer];
    const mr_dense_layer *dense = &gpu->dense.layers[layer];
    const mr_pass_buffers *buffers = gpu->pass.buffers;
    const mr_state_layout *state = &gpu->state;
    return (mr_k_attention){
        .rows = gpu->pass.inputs.rows,
        .projected = buffers->projected,
        .rope = gpu->pass.inputs.rope,
        .block_rope = gpu->pass.inputs.block_rope,
        .q_norm = dense->q_norm,
        .k_norm = dense->k_norm,
        .index_q_norm = dense->index_q_norm,
        .index_k_norm = dense->index_k_norm,
        .queries = buffers->queries,
        .index_queries = buffers->index_queries,
        .scores = buffers->scores,
        .blocks = buffers->blocks,
        .history = layer_history(gpu, gpu->dims->delta_layers * mr_delta_channels(gpu->dims) +
                                          source->kind_index * MR_INDEX_HEAD),
        .kv_offset = source->kind_index * state->layer_kv_bytes,
        .block_keys = (state->max_vram_pages ? (uint32_t)state->block_keys : state->page_kv_bytes) +
                      source->kind_index * state->layer_key_bytes,
        .page_keys = state->max_vram_pages ? state->page_key_bytes : 0,
        .kv_bytes = state->kv_bytes,
        .window = layer == gpu->dims->layers ? MR_MTP_WINDOW : 0,
        .projected_stride = dense->in.columns[dense->in.count],
        .k_column = dense->in.columns[MR_ATTENTION_K],
        .v_column = dense->in.columns[MR_ATTENTION_V],
        .index_q_column = dense->in.columns[MR_ATTENTION_INDEX_Q],
        .index_k_column = dense->in.columns[MR_ATTENTION_INDEX_K],
        .heads = gpu->dims->heads,
        .kv_heads = gpu->dims->kv_heads,
        .index_heads = source->attention.sparse ? gpu->dims->index_heads : 0,
        .index_blocks = gpu->dims->index_blocks,
        .epsilon = gpu->dims->epsilon,
    };
}

void mr_gpu_rope_store_kv(mr_gpu *gpu, const mr_k_attention *attention) {
    uint32_t units = attention->heads + attention->kv_heads + attention->index_heads + 1;
    MR_LAUNCH(&gpu->kernels, rope_store_kv, "RoPE, KV store", gpu->pass.batch->rows,
              mr_blocks(units, BLOCK_WARPS), 0, *attention);
}

void mr_gpu_select_blocks(mr_gpu *gpu, const mr_k_attention *attention, uint32_t page_blocks) {
    size_t lines = MR_K_PAGE / MR_INDEX_BLOCK + attention->index_heads * MR_K_SCORE_ROWS;
    MR_LAUNCH(&gpu->kernels, indexer_score, "indexer scores", page_blocks,
              mr_blocks(attention->row_count, attention->tile_rows),
              lines * MR_K_SCORE_STRIDE * sizeof(uint16_t), *attention);
    const uint32_t runs = (uint32_t)mr_round_up(mr_blocks(attention->score_stride, MR_K_SELECT_RUN), 4);
    const uint32_t room = mr_launch_shared_limit(&gpu->kernels) / sizeof(uint32_t) - MR_K_SELECT_WORDS;
    const uint32_t listed = MR_MIN(attention->index_blocks, MR_MIN(runs, room) / 2);
    mr_k_attention select = *attention;
    select.max_runs = MR_MIN(runs, (room - listed) / 4 * 4);
    MR_LAUNCH(&gpu->kernels, indexer_top_k, "indexer top-k", attention->row_count, 1,
              (MR_K_SELECT_WORDS + select.max_runs + listed) * sizeof(uint32_t), select);
}

void mr_gpu_attend(mr_gpu *gpu, const mr_k_attention *attention) {
    mr_grid grid = {attention->row_count, attention->kv_heads, attention->splits};
    mr_kernel_id kernel =
        attention->kv_bytes == MR_K_F16_KV_BYTES ? MR_KERNEL_attention_f16 : MR_KERNEL_attention_int8;
    mr_launch(&gpu->kernels, gpu->kernels.by_id[kernel], "attention", grid, MR_K_ATTEND_SHARED, attention,
              sizeof *attention);
}
