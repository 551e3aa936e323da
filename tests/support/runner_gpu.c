/* The suite's target for the GPU back end: a device, an expert cache and a VRAM pool of chosen sizes. */
#include "support/runner_gpu.h"

#include "experts/sizes.h"

enum { THREADS = 2, STATES = 2 };

moraine_status runner_gpu_open_device(mr_device **device, moraine_error *error) {
    uint32_t index = 0;
    MR_TRY(mr_device_choose(&index, error));
    return mr_device_open(index, device, error);
}

uint64_t runner_gpu_sequence_bytes(const runner_gpu *gpu, uint32_t tokens) {
    const mr_experts_needs *needs = &gpu->needs;
    tokens = needs->resident_tokens ? MR_MIN(tokens, needs->resident_tokens) : tokens;
    return needs->sequence_base + mr_round_up(tokens, needs->page_tokens) * needs->sequence_per_token;
}

static moraine_status open_gpu(void *user, const mr_weights *weights, uint32_t max_rows, uint32_t max_context,
                               mr_backend **backend, moraine_error *error) {
    runner_gpu *gpu = user;
    MR_TRY((gpu->open_device ? gpu->open_device : runner_gpu_open_device)(&gpu->device, error));
    MR_TRY(mr_thread_pool_new(THREADS, &gpu->pool, error));
    const moraine_plan plan = {.threads = THREADS,
                               .prefill = max_rows,
                               .max_context = max_context,
                               .kv = gpu->kv,
                               .kv_resident = gpu->kv_resident};
    const mr_experts_needs needs = gpu->needs = mr_experts_measure(weights, &plan);
    uint64_t sequence = runner_gpu_sequence_bytes(gpu, max_context);
    uint64_t expert_bytes = 0;
    for (uint32_t layer = 0; layer < mr_expert_layers(weights); layer++)
        expert_bytes += (uint64_t)mr_bytes_in_layer(weights, layer) * weights->dims.experts;

    /* An integrated GPU caches experts only outside the pool. Without room there, a test that asks for a
     * cache would have none, and its experts would come from the disk to the CPU. */
    const bool carve_out = mr_device_describe(gpu->device)->integrated && !gpu->tight && gpu->spare == 0;

    mr_experts_config config = {
        .weights = weights,
        .device = gpu->device,
        .pool = gpu->pool,
        .level = mr_cpu_detect(),
        .max_rows = max_rows,
        .max_context = max_context,
        .kv = gpu->kv,
        .kv_resident = gpu->kv_resident,
        .vram_limit = UINT64_MAX,
        .vram_pool = STATES * sequence + needs.prefill_workspace + needs.stream_buffers +
                     (gpu->tight ? 0 : expert_bytes),
        .vram_experts_only = carve_out ? expert_bytes : (uint64_t)((double)gpu->spare * (double)expert_bytes),
        .max_cached = (uint32_t)(gpu->cached * (float)mr_expert_total(weights)),
        .ram_experts = (uint64_t)((double)gpu->in_ram * (double)expert_bytes),
        .pcie_fraction = gpu->pcie_fraction,
    };
    MR_TRY(mr_experts_new(&config, &gpu->experts, error));
    *backend = mr_experts_backend(gpu->experts);
    return MORAINE_OK;
}

static void close_gpu(void *user, mr_backend *backend) {
    (void)backend;
    runner_gpu *gpu = user;
    mr_experts_stats(gpu->experts, &gpu->stats);
    mr_experts_free(gpu->experts);
    mr_thread_pool_free(gpu->pool);
    mr_device_close(gpu->device);
}

suite_target runner_gpu_target(runner_gpu *gpu) {
    return (suite_target){SUITE_ROUNDED, gpu, open_gpu, close_gpu};
}
