/* Kernel lookup and launch. Where the self-test has set a fallback, a portable kernel replaces the tuned
 * one. */
#include "backend/gpu/launch.h"

#include "backend/gpu/kernels/expert_args.h"

#include <stdio.h>
#include <stdlib.h>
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

/* Tuned kernels, by the prefix of their names, and the general ones that take the same launch. */
static const struct {
    const char *prefix, *general;
} TUNED[] = {
    {"matvec_", "matvec_any"},
    {"hc_up_", "hc_up_any"},
};

static mr_gpu_kernel find_named(const mr_launcher *kernels, const char *name, uint32_t threads) {
    const char *general = name;
    for (size_t i = 0; i < MR_COUNT(TUNED); i++)
        if (strncmp(name, TUNED[i].prefix, strlen(TUNED[i].prefix)) == 0)
            general = TUNED[i].general;
    for (size_t i = 0; i < MR_COUNT(PORTABLE); i++)
        if (kernels->info->fallbacks & PORTABLE[i].fallback &&
            strcmp(PORTABLE[i].name + strlen("portable_"), general) == 0)
            return (mr_gpu_kernel){mr_device_kernel(kernels->device, PORTABLE[i].name), threads,
                                   MR_K_EXCHANGE_BYTES};
    return (mr_gpu_kernel){mr_device_kernel(kernels->device, name), threads, 0};
}

uint32_t mr_launch_shared_limit(const mr_launcher *kernels) {
    return kernels->info->shared_bytes -
           (kernels->info->fallbacks & MR_ALL_PORTABLE ? MR_K_EXCHANGE_BYTES : 0);
}

/* `type` if it is among `tuned`, which have kernels of their own, and otherwise -1. Of those kernels, only
 * NVFP4's apply scales. */
static int tuned_type(const mr_moe *moe, mr_type type, const mr_type *tuned, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (tuned[i] == type && (!moe->scales || type == MR_NVFP4))
            return (int)type;
    return -1;
}

static mr_gpu_kernel find_for_type(const mr_launcher *kernels, const char *family, int type) {
    char name[64];
    snprintf(name, sizeof name, "%s_%s", family, type < 0 ? "any" : mr_type_describe((mr_type)type)->name);
    return find_named(kernels, name, MR_K_EXPERTS_THREADS);
}

static mr_expert_kernels find_expert_kernels(const mr_launcher *kernels, const mr_moe *moe) {
#define MR_TYPE_OF(name) MR_##name,
    static const mr_type gates[] = {MR_K_GATE_TYPES(MR_TYPE_OF)}, downs[] = {MR_K_DOWN_TYPES(MR_TYPE_OF)};
#undef MR_TYPE_OF
    const mr_type gate = moe->routed[MR_GATE].type;
    const bool general = kernels->info->fallbacks & MR_PORTABLE_DECODE;
    const int in =
        general || gate != moe->routed[MR_UP].type ? -1 : tuned_type(moe, gate, gates, MR_COUNT(gates));
    const int out = general ? -1 : tuned_type(moe, moe->routed[MR_DOWN].type, downs, MR_COUNT(downs));
    return (mr_expert_kernels){find_for_type(kernels, "expert_matvec_gate_up", in),
                               find_for_type(kernels, "expert_matvec_down", out), in, out};
}

moraine_status mr_launcher_init(mr_launcher *kernels, mr_device *device, mr_stream *stream,
                                const mr_weights *weights, uint32_t layers, moraine_error *error) {
    *kernels = (mr_launcher){.device = device, .info = mr_device_describe(device), .stream = stream};
    kernels->experts = calloc(layers, sizeof *kernels->experts);
    if (!kernels->experts)
        return mr_fail_memory(error, "the list of kernels");
    for (size_t i = 0; i < MR_KERNEL_COUNT; i++)
        kernels->by_id[i] = find_named(kernels, KERNELS[i].name, KERNELS[i].threads);
    for (uint32_t layer = 0; layer < layers; layer++)
        kernels->experts[layer] = find_expert_kernels(kernels, &weights->layers[layer].moe);
    return mr_device_check(device, error);
}

void mr_launcher_free(mr_launcher *kernels) {
    free(kernels->experts);
}

void mr_launch(mr_launcher *kernels, mr_gpu_kernel kernel, const char *label, mr_grid grid,
               size_t shared_bytes, const void *arguments, size_t argument_bytes) {
    mr_stream_launch(kernels->stream, kernel.handle, grid, kernel.threads,
                     (uint32_t)shared_bytes + kernel.extra_shared, arguments, argument_bytes);
    mr_launch_mark(kernels, label);
}

void mr_launch_copy(mr_launcher *kernels, const char *label, mr_address to, mr_address from, uint64_t bytes) {
    const mr_k_copy copy = {.to = to, .from = from, .count = mr_blocks(bytes, 16)};
    const uint32_t blocks =
        MR_MIN(mr_blocks(copy.count, MR_K_BLOCK_THREADS), 2 * kernels->info->multiprocessors);
    MR_LAUNCH(kernels, copy_buffer, label, blocks, 1, 0, copy);
}

void mr_launch_mark(mr_launcher *kernels, const char *label) {
    mr_marks *marks = kernels->marks;
    if (!marks || marks->count == MR_MAX_MARKS)
        return;
    const mr_gpu_kernel kernel = kernels->by_id[MR_KERNEL_store_time];
    const mr_k_store stamp = {.to = kernels->timestamps + marks->count * sizeof(uint64_t)};
    marks->names[marks->count++] = label;
    mr_stream_launch(kernels->stream, kernel.handle, (mr_grid){1, 1, 1}, kernel.threads, 0, &stamp,
                     sizeof stamp);
}

void mr_marks_add_to_profile(const mr_launcher *kernels, const mr_marks *marks, uint64_t *scratch,
                             mr_profile *profile) {
    mr_stream_download(kernels->stream, scratch, kernels->timestamps, marks->count * sizeof *scratch);
    mr_stream_sync(kernels->stream);
    for (uint32_t i = 1; i < marks->count; i++)
        mr_profile_add(profile, marks->names[i], 1e-9 * (double)(scratch[i] - scratch[i - 1]));
}
