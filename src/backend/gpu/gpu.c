/* Creating and freeing the GPU back end, its table of operations, and the calls that the expert cache makes
 * on it. */
#include "backend/gpu/ops.h"

#include <assert.h>
#include <stdlib.h>

/* ---- The table of operations ---- */

/* After a failure, the remaining operations of a pass do nothing. */
static bool has_failed(const mr_backend *backend) {
    return ((const mr_gpu *)backend)->pass.failure.status != MORAINE_OK;
}

#define DISPATCH(backend, operation, ...)                                                                    \
    do {                                                                                                     \
        mr_gpu *gpu = (mr_gpu *)(backend);                                                                   \
        if (!has_failed(backend))                                                                            \
            (gpu->pass.mode == MR_PASS_PREFILL ? &mr_prefill_ops : &mr_decode_ops)->operation(__VA_ARGS__);  \
    } while (0)

static void embed(mr_backend *backend) {
    DISPATCH(backend, embed, gpu);
}

static void ngram(mr_backend *backend) {
    mr_gpu_take_late_rows((mr_gpu *)backend);
    DISPATCH(backend, ngram, gpu);
}

static void hc_pre(mr_backend *backend, uint32_t layer, mr_hc_role role) {
    DISPATCH(backend, hc_pre, gpu, &gpu->dense.layers[layer].hc[role]);
}

static void delta(mr_backend *backend, uint32_t layer) {
    DISPATCH(backend, delta, gpu, layer);
}

static void attention(mr_backend *backend, uint32_t layer) {
    DISPATCH(backend, attention, gpu, layer);
}

static void moe(mr_backend *backend, uint32_t layer) {
    if (((mr_gpu *)backend)->pass.mode != MR_PASS_PREFILL)
        mr_gpu_take_late_rows((mr_gpu *)backend);
    ((mr_gpu *)backend)->pass.moe_layer = layer;
    DISPATCH(backend, moe, gpu, layer);
}

static void logits(mr_backend *backend) {
    DISPATCH(backend, logits, gpu);
}

static void steer(mr_backend *backend, uint32_t layer) {
    if (!has_failed(backend))
        mr_gpu_steer((mr_gpu *)backend, layer);
}

static void mtp_input(mr_backend *backend) {
    if (!has_failed(backend))
        mr_gpu_mtp_input((mr_gpu *)backend);
}

static void mtp_store_kv(mr_backend *backend) {
    if (!has_failed(backend))
        mr_gpu_mtp_store_kv((mr_gpu *)backend);
}

static void free_gpu(mr_backend *backend) {
    mr_gpu *gpu = (mr_gpu *)backend;
    mr_stream_sync(gpu->stream);
    for (size_t rows = 0; rows < MR_DECODE_ROWS; rows++)
        for (size_t kind = 0; kind < MR_GRAPH_KINDS; kind++)
            free(gpu->graphs.by_shape[rows][kind].marks);
    mr_kv_free_host_pages(&gpu->kv_pages);
    mr_vram_pool_destroy(&gpu->pool, gpu->device);
    mr_device_free(gpu->device, gpu->work);
    mr_device_free_host(gpu->device, gpu->host);
    mr_dense_free(&gpu->dense, gpu->device);
    mr_launcher_free(&gpu->kernels);
    free(gpu);
}

static const mr_backend_ops OPS = {
    .free = free_gpu,
    .state_new = mr_gpu_state_new,
    .state_free = mr_gpu_state_free,
    .state_clear = mr_gpu_state_clear,
    .state_reserve = mr_gpu_state_reserve,
    .state_accept = mr_gpu_state_accept,
    .checkpoint_save = mr_gpu_checkpoint_save,
    .checkpoint_load = mr_gpu_checkpoint_load,
    .page_save = mr_gpu_page_save,
    .page_load = mr_gpu_page_load,
    .begin = mr_gpu_begin_pass,
    .embed = embed,
    .ngram = ngram,
    .hc_pre = hc_pre,
    .delta = delta,
    .attention = attention,
    .moe = moe,
    .steer = steer,
    .logits = logits,
    .mtp_input = mtp_input,
    .mtp_store_kv = mtp_store_kv,
    .end = mr_gpu_end_pass,
    .get = mr_gpu_get,
    .set = mr_gpu_set,
};

/* ---- Measuring and loading ---- */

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
        .saved = mr_saved_format_of(&weights->dims, &state),
    };
}

static moraine_status load(mr_gpu *gpu, const mr_gpu_config *config, moraine_error *error) {
    mr_device *device = gpu->device;
    MR_TRY(mr_launcher_init(&gpu->kernels, device, gpu->stream, config->weights, mr_gpu_layers(gpu->dims),
                            error));
    MR_TRY(mr_dense_load(config, gpu->stream, &gpu->dense, error));

    uint64_t work = mr_lay_out_decode(config->weights, &gpu->sizes, gpu->max_context, 0).end;
    MR_TRY(mr_device_alloc(device, work, "the work buffers", &gpu->work, error));
    mr_stream_zero(gpu->stream, gpu->work, work);
    gpu->decode = mr_lay_out_decode(config->weights, &gpu->sizes, gpu->max_context, gpu->work);
    gpu->kernels.timestamps = gpu->decode.marks;
    MR_TRY(mr_decode_check(gpu, error));

    void *host = NULL;
    MR_TRY(mr_device_alloc_host(device, gpu->host_layout.end, "the work buffers", &host, &gpu->host_address,
                                error));
    gpu->host = host;
    gpu->staging.buffers = mr_host(gpu, gpu->host_layout.staging);
    for (uint32_t expert = 0; expert < mr_id_layers(gpu->dims) * gpu->dims->experts; expert++)
        mr_gpu_set_expert(gpu, expert, MR_K_CPU_ONLY);

    return mr_device_check(device, error);
}

moraine_status mr_gpu_new(const mr_gpu_config *config, mr_gpu **result, moraine_error *error) {
    const mr_weights *weights = config->weights;
    mr_gpu *gpu = calloc(1, sizeof *gpu);
    if (!gpu)
        return mr_fail_memory(error, "the GPU back end");
    gpu->backend = (mr_backend){.ops = &OPS, .weights = weights};
    gpu->dims = &weights->dims;
    gpu->handler = config->handler;
    gpu->max_rows = config->limits.max_rows;
    gpu->max_context = config->limits.max_context;
    gpu->stride = mr_padded(weights->dims.hidden_size);
    gpu->device = config->device;
    gpu->info = mr_device_describe(config->device);
    gpu->stream = mr_stream_new(config->device);
    gpu->pass.routed = mr_event_new(config->device, false);
    gpu->sizes = mr_dense_measure(weights);
    gpu->state = mr_lay_out_state(&weights->dims, &config->limits);
    const mr_state_layout whole = mr_lay_out_state(&mr_whole_model(weights)->dims, &config->limits);
    gpu->backend.saved = mr_saved_format_of(&mr_whole_model(weights)->dims, &whole);
    gpu->host_layout = mr_lay_out_host(weights, &gpu->state, gpu->max_rows);
    gpu->staging = (mr_staging){
        .stream = gpu->stream, .threads = config->threads, .buffer_bytes = gpu->host_layout.staging_bytes};
    for (size_t i = 0; i < MR_COUNT(gpu->staging.copied); i++)
        gpu->staging.copied[i] = mr_event_new(config->device, false);
    gpu->pool = (mr_vram_pool){.stream = gpu->stream,
                               .set_limit = config->handler.set_pool_limit,
                               .context = config->handler.context};
    gpu->kv_pages = (mr_kv_pages){.kernels = &gpu->kernels, .pool = &gpu->pool, .layout = &gpu->state};

    moraine_status status = load(gpu, config, error);
    if (status == MORAINE_OK)
        *result = gpu;
    else
        free_gpu(&gpu->backend);
    return status;
}

moraine_status mr_gpu_create_pool(mr_gpu *gpu, uint64_t bytes, uint64_t vram_limit, moraine_error *error) {
    mr_device *device = gpu->device;
    uint64_t taken = mr_device_vram_used(device) + MR_DRIVER_GROWTH;
    uint64_t room = vram_limit - MR_MIN(taken, vram_limit);
    gpu->pool.bytes = MR_MIN(mr_round_up(bytes, MR_POOL_ALIGNMENT), room - room % MR_POOL_ALIGNMENT);
    if (gpu->pool.bytes < gpu->state.bytes + gpu->state.vram_page_bytes)
        return mr_fail(
            error, MORAINE_ERROR_MEMORY,
            "the driver and the dense weights take %.2f GiB of the %.2f GiB of VRAM allowed, which leaves "
            "no room for a sequence: raise --vram",
            (double)taken / MR_GIB, (double)vram_limit / MR_GIB);
    MR_TRY(mr_device_alloc(device, gpu->pool.bytes, "the expert cache", &gpu->pool.base, error));
    return mr_device_check(device, error);
}

/* ---- For the expert cache ---- */

mr_backend *mr_gpu_backend(mr_gpu *gpu) {
    return &gpu->backend;
}

mr_stream *mr_gpu_stream(const mr_gpu *gpu) {
    return gpu->stream;
}

uint32_t mr_gpu_graph_count(const mr_gpu *gpu) {
    return gpu->graphs.count;
}

void mr_gpu_mark(mr_gpu *gpu, const char *label) {
    mr_launch_mark(&gpu->kernels, label);
}

mr_address mr_gpu_pool(const mr_gpu *gpu, uint64_t *bytes) {
    *bytes = gpu->pool.bytes;
    return gpu->pool.base;
}

uint64_t mr_gpu_sequence_bytes(const mr_gpu *gpu) {
    return mr_vram_pool_owned_bytes(&gpu->pool);
}

uint64_t mr_gpu_host_kv_bytes(const mr_gpu *gpu) {
    return (uint64_t)gpu->kv_pages.host_page_count * gpu->state.page_kv_bytes;
}

moraine_status mr_gpu_pool_alloc(mr_gpu *gpu, uint64_t bytes, const char *what, mr_address *address,
                                 moraine_error *error) {
    return mr_vram_pool_alloc(&gpu->pool, (mr_pool_block){.bytes = bytes}, what, address, error);
}

void mr_gpu_pool_free(mr_gpu *gpu) {
    mr_vram_pool_free_workspace(&gpu->pool);
}

void mr_gpu_set_expert(mr_gpu *gpu, uint32_t expert, uint64_t entry) {
    assert(expert < mr_id_layers(gpu->dims) * gpu->dims->experts);
    uint64_t *table = mr_host(gpu, gpu->host_layout.expert_table);
    table[expert] = entry;
    gpu->expert_table_changed = true;
}
