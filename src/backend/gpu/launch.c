/* Launching kernels, and timing them by the GPU's own clock, which also works inside a graph. */
#include "backend/gpu/pass.h"

#include <stdio.h>
#include <string.h>

static const struct {
    const char *name;
    uint32_t threads;
} KERNELS[] = {
#define MR_KERNEL_ROW(name, threads) {#name, threads},
    MR_KERNELS(MR_KERNEL_ROW)
#undef MR_KERNEL_ROW
};

static const struct {
    mr_fallback fallback;
    const char *name;
} PORTABLE[] = {
#define MR_PORTABLE_ROW(fallback, file, name) {MR_PORTABLE_##fallback, "portable_" #name},
    MR_K_PORTABLE_KERNELS(MR_PORTABLE_ROW)
#undef MR_PORTABLE_ROW
};

/* Tuned kernels, by the start of their names, and the general ones that are launched alike. */
static const struct {
    const char *start, *general;
} TUNED[] = {
    {"matvec_", "matvec_any"},
    {"hc_down_", "hc_down_any"},
    {"hc_up_", "hc_up_any"},
    {"expert_gemm_gate_up_", "expert_gemm_gate_up_any"},
    {"thin_expert_gemm_gate_up_", "expert_gemm_gate_up_any"},
    {"expert_gemm_down_", "expert_gemm_down_any"},
    {"thin_expert_gemm_down_", "expert_gemm_down_any"},
};

static mr_gpu_kernel find_named(const mr_gpu *gpu, const char *name, uint32_t threads) {
    const char *general = name;
    for (size_t i = 0; i < MR_COUNT(TUNED); i++)
        if (strncmp(name, TUNED[i].start, strlen(TUNED[i].start)) == 0)
            general = TUNED[i].general;
    for (size_t i = 0; i < MR_COUNT(PORTABLE); i++)
        if (gpu->info->fallbacks & PORTABLE[i].fallback &&
            strcmp(PORTABLE[i].name + strlen("portable_"), general) == 0)
            return (mr_gpu_kernel){mr_device_kernel(gpu->device, PORTABLE[i].name), threads,
                                   MR_K_EXCHANGE_BYTES};
    return (mr_gpu_kernel){mr_device_kernel(gpu->device, name), threads, 0};
}

uint32_t mr_gpu_shared_limit(const mr_gpu *gpu) {
    return gpu->info->shared_bytes - (gpu->info->fallbacks & MR_ALL_PORTABLE ? MR_K_EXCHANGE_BYTES : 0);
}

/* How the names of the kernels for `type` end, if the types in `own` have theirs. */
static const char *suffix(mr_type type, const mr_type *own, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (own[i] == type)
            return mr_type_describe(type)->name;
    return "any";
}

static mr_gpu_kernel find(const mr_gpu *gpu, const char *family, const char *type, uint32_t threads) {
    char name[64];
    snprintf(name, sizeof name, "%s_%s", family, type);
    return find_named(gpu, name, threads);
}

static mr_expert_kernels find_expert_kernels(const mr_gpu *gpu, const mr_moe *moe) {
#define MR_TYPE_OF(name) MR_##name,
    static const mr_type gates[] = {MR_K_GATE_TYPES(MR_TYPE_OF)}, downs[] = {MR_K_DOWN_TYPES(MR_TYPE_OF)};
#undef MR_TYPE_OF
    bool alike = moe->routed[MR_GATE].type == moe->routed[MR_UP].type;
    const char *gate = suffix(moe->routed[MR_GATE].type, gates, alike ? MR_COUNT(gates) : 0);
    const char *down = suffix(moe->routed[MR_DOWN].type, downs, MR_COUNT(downs));
    bool q2_0_in = alike && moe->routed[MR_GATE].type == MR_Q2_0,
         q2_0_out = moe->routed[MR_DOWN].type == MR_Q2_0;
    bool general = gpu->info->fallbacks & MR_PORTABLE_DECODE;
    bool any_in = general || (q2_0_in && moe->routed[MR_GATE].cols % MR_K_Q2_0_UNIT),
         any_out = general || (q2_0_out && moe->routed[MR_DOWN].cols % MR_K_Q2_0_UNIT);
    return (mr_expert_kernels){
        .in = find(gpu, "expert_matvec_gate_up", any_in ? "any" : gate, 32 * MR_K_EXPERT_WARPS),
        .out = find(gpu, "expert_matvec_down", any_out ? "any" : down, 32 * MR_K_EXPERT_WARPS),
        .tile_in = {find(gpu, "expert_gemm_gate_up", gate, MR_K_EXPERT_TILE_THREADS),
                    find(gpu, "thin_expert_gemm_gate_up", gate, MR_K_EXPERT_TILE_THREADS)},
        .tile_out = {find(gpu, "expert_gemm_down", down, MR_K_EXPERT_TILE_THREADS),
                     find(gpu, "thin_expert_gemm_down", down, MR_K_EXPERT_TILE_THREADS)},
        .q2_0_in = q2_0_in && !any_in,
        .q2_0_out = q2_0_out && !any_out,
        .any_in = any_in || strcmp(gate, "any") == 0,
    };
}

void mr_gpu_find_kernels(mr_gpu *gpu) {
    for (size_t i = 0; i < MR_KERNEL_COUNT; i++)
        gpu->kernels[i] = find_named(gpu, KERNELS[i].name, KERNELS[i].threads);
    for (uint32_t layer = 0; layer < mr_gpu_layers(gpu->dims); layer++)
        gpu->expert_kernels[layer] = find_expert_kernels(gpu, &gpu->backend.weights->layers[layer].moe);
}

void mr_gpu_mark(mr_gpu *gpu, const char *name) {
    mr_marks *marks = gpu->marks;
    if (!marks || marks->count == MR_MAX_MARKS)
        return;
    mr_k_store stamp = {.to = gpu->decode.marks + marks->count * sizeof(uint64_t)};
    marks->names[marks->count++] = name;
    mr_stream_launch(gpu->stream, gpu->kernels[MR_KERNEL_store_time].handle, (mr_grid){1, 1, 1},
                     KERNELS[MR_KERNEL_store_time].threads, 0, &stamp, sizeof stamp);
}

void mr_gpu_add_marks_to_profile(mr_gpu *gpu, const mr_marks *marks) {
    uint64_t *times = mr_host(gpu, gpu->host_layout.marks);
    mr_stream_download(gpu->stream, times, gpu->decode.marks, marks->count * sizeof *times);
    mr_stream_sync(gpu->stream);
    for (uint32_t i = 1; i < marks->count; i++)
        mr_profile_add(gpu->backend.profile, marks->names[i], 1e-9 * (double)(times[i] - times[i - 1]));
}

void mr_gpu_launch(mr_gpu *gpu, mr_gpu_kernel kernel, const char *label, mr_grid grid, size_t shared_bytes,
                   const void *arguments, size_t argument_bytes) {
    mr_stream_launch(gpu->stream, kernel.handle, grid, kernel.threads,
                     (uint32_t)shared_bytes + kernel.extra_shared, arguments, argument_bytes);
    mr_gpu_mark(gpu, label);
}

void mr_gpu_fetch(mr_gpu *gpu, mr_address to, uint64_t offset, uint64_t bytes) {
    mr_k_copy copy = {.to = to, .from = gpu->host_address + offset, .count = mr_blocks(bytes, 16)};
    uint32_t blocks = MR_MIN(mr_blocks(copy.count, MR_K_BLOCK_THREADS), 2 * gpu->info->multiprocessors);
    MR_LAUNCH(gpu, copy_buffer, "from the host", blocks, 1, 0, copy);
}
