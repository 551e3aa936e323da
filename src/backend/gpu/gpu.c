/* The back end's life: measuring, loading and freeing. */
#include "backend/gpu/pass.h"

#include <stdlib.h>

mr_gpu_needs mr_gpu_measure(const mr_weights *weights, const mr_gpu_limits *limits) {
    const uint32_t rows = limits->max_rows, context = limits->max_context;
    mr_dense_sizes sizes = mr_dense_measure(weights);
    mr_state_layout state = mr_lay_out_state(&weights->dims, limits);
    uint64_t staged_pages =
        state.max_vram_pages ? mr_divide_up(MR_MIN(context, mr_tokens_read(&weights->dims, rows)), MR_K_PAGE)
                             : 0;
    return (mr_gpu_needs){
        .vram_dense = sizes.bytes,
        .vram_work = mr_lay_out_decode(weights, &sizes, context, 0).end,
        .sequence_base = state.bytes,
        .sequence_per_token = state.vram_page_bytes / MR_K_PAGE,
        .ram_per_token = state.max_vram_pages ? state.page_kv_bytes / MR_K_PAGE : 0,
        .resident_tokens = state.max_vram_pages * MR_K_PAGE,
        .prefill_workspace =
            mr_lay_out_prefill(weights, &sizes, rows, context, staged_pages * state.layer_kv_bytes, 0).end,
        .ram_work = sizeof(mr_gpu) + MR_MAX(mr_lay_out_host(weights, &state, rows).end, 2 * sizes.staging),
        .saved = mr_saved_form_of(&weights->dims, &state),
    };
}

static moraine_status load(mr_gpu *gpu, const mr_gpu_config *config, moraine_error *error) {
    mr_device *device = gpu->device;
    gpu->expert_kernels = calloc(mr_gpu_layers(gpu->dims), sizeof *gpu->expert_kernels);
    if (!gpu->expert_kernels)
        return mr_fail_memory(error, "the list of kernels");
    mr_gpu_find_kernels(gpu);
    MR_TRY(mr_device_check(device, error));
    MR_TRY(mr_dense_load(config, gpu->stream, &gpu->dense, error));

    uint64_t work = mr_lay_out_decode(config->weights, &gpu->sizes, gpu->max_context, 0).end;
    MR_TRY(mr_device_alloc(device, work, "the work buffers", &gpu->work, error));
    mr_stream_zero(gpu->stream, gpu->work, work);
    gpu->decode = mr_lay_out_decode(config->weights, &gpu->sizes, gpu->max_context, gpu->work);
    MR_TRY(mr_decode_check(gpu, error));

    void *host = NULL;
    MR_TRY(mr_device_alloc_host(device, gpu->host_layout.end, "the work buffers", &host, &gpu->host_address,
                                error));
    gpu->host = host;
    for (uint32_t expert = 0; expert < mr_id_layers(gpu->dims) * gpu->dims->experts; expert++)
        mr_gpu_set_expert(gpu, expert, MR_K_CPU_ONLY);

    return mr_device_check(device, error);
}

moraine_status mr_gpu_create_pool(mr_gpu *gpu, uint64_t bytes, uint64_t vram_limit, moraine_error *error) {
    mr_device *device = gpu->device;
    uint64_t taken = mr_device_vram_used(device) + MR_DRIVER_GROWTH;
    uint64_t room = vram_limit - MR_MIN(taken, vram_limit);
    gpu->pool_bytes = MR_MIN(mr_round_up(bytes, 256), room / 256 * 256);
    if (gpu->pool_bytes < gpu->state.bytes + gpu->state.vram_page_bytes)
        return mr_fail(
            error, MORAINE_ERROR_MEMORY,
            "the driver and the dense weights take %.2f GiB of the %.2f GiB of VRAM allowed, which leaves "
            "no room for a sequence: raise --vram",
            (double)taken / MR_GIB, (double)vram_limit / MR_GIB);
    MR_TRY(mr_device_alloc(device, gpu->pool_bytes, "the expert cache", &gpu->pool, error));
    return mr_device_check(device, error);
}

moraine_status mr_gpu_new(const mr_gpu_config *config, mr_gpu **result, moraine_error *error) {
    const mr_weights *weights = config->weights;
    mr_gpu *gpu = calloc(1, sizeof *gpu);
    if (!gpu)
        return mr_fail_memory(error, "the GPU back end");
    gpu->backend = (mr_backend){.ops = &mr_gpu_ops, .weights = weights};
    gpu->dims = &weights->dims;
    gpu->handler = config->handler;
    gpu->max_rows = config->limits.max_rows;
    gpu->max_context = config->limits.max_context;
    gpu->stride = mr_padded(weights->dims.hidden_size);
    gpu->device = config->device;
    gpu->info = mr_device_describe(config->device);
    gpu->stream = mr_stream_new(config->device);
    gpu->reached = mr_event_new(config->device, false);
    gpu->threads = config->threads;
    for (size_t i = 0; i < MR_COUNT(gpu->ferried); i++)
        gpu->ferried[i] = mr_event_new(config->device, false);
    gpu->sizes = mr_dense_measure(weights);
    gpu->state = mr_lay_out_state(&weights->dims, &config->limits);
    const mr_state_layout whole = mr_lay_out_state(&mr_whole_model(weights)->dims, &config->limits);
    gpu->backend.saved = mr_saved_form_of(&mr_whole_model(weights)->dims, &whole);
    gpu->host_layout = mr_lay_out_host(weights, &gpu->state, gpu->max_rows);

    moraine_status status = load(gpu, config, error);
    if (status == MORAINE_OK)
        *result = gpu;
    else
        mr_gpu_free(&gpu->backend);
    return status;
}

void mr_gpu_free(mr_backend *backend) {
    mr_gpu *gpu = (mr_gpu *)backend;
    mr_stream_sync(gpu->stream);
    for (size_t rows = 0; rows < MR_DECODE_ROWS; rows++)
        for (size_t kind = 0; kind < MR_GRAPH_KINDS; kind++)
            free(gpu->recordings[rows][kind].marks);
    mr_gpu_free_host_pages(gpu);
    mr_device_free(gpu->device, gpu->pool);
    mr_device_free(gpu->device, gpu->work);
    mr_device_free_host(gpu->device, gpu->host);
    mr_dense_free(&gpu->dense, gpu->device);
    free(gpu->expert_kernels);
    free(gpu->loans);
    free(gpu);
}

mr_backend *mr_gpu_backend(mr_gpu *gpu) {
    return &gpu->backend;
}

mr_stream *mr_gpu_stream(const mr_gpu *gpu) {
    return gpu->stream;
}

uint32_t mr_gpu_graph_count(const mr_gpu *gpu) {
    return gpu->graph_count;
}

void mr_gpu_set_expert(mr_gpu *gpu, uint32_t expert, uint64_t entry) {
    uint64_t *table = mr_host(gpu, gpu->host_layout.expert_table);
    table[expert] = entry;
    gpu->table_changed = true;
}
