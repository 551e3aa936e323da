/* Launching kernels, and timing them by the GPU's own clock, which also works inside a graph. */
#include "backend/gpu/pass.h"

static const struct {
    const char *name;
    uint32_t threads;
} KERNELS[] = {
#define MR_KERNEL_ROW(name, threads) {#name, threads},
    MR_KERNELS(MR_KERNEL_ROW)
#undef MR_KERNEL_ROW
};

void mr_gpu_find_kernels(mr_gpu *gpu) {
    for (size_t i = 0; i < MR_KERNEL_COUNT; i++)
        gpu->kernels[i] = mr_device_kernel(gpu->device, KERNELS[i].name);
}

void mr_gpu_mark(mr_gpu *gpu, const char *name) {
    mr_marks *marks = gpu->marks;
    if (!marks || marks->count == MR_MAX_MARKS)
        return;
    mr_k_store stamp = {.to = gpu->decode.marks + marks->count * sizeof(uint64_t)};
    marks->names[marks->count++] = name;
    mr_stream_launch(gpu->stream, gpu->kernels[MR_KERNEL_store_time], (mr_grid){1, 1, 1},
                     KERNELS[MR_KERNEL_store_time].threads, 0, &stamp, sizeof stamp);
}

void mr_gpu_book_marks(mr_gpu *gpu, const mr_marks *marks) {
    uint64_t *times = mr_host(gpu, gpu->host_layout.marks);
    mr_stream_download(gpu->stream, times, gpu->decode.marks, marks->count * sizeof *times);
    mr_stream_sync(gpu->stream);
    for (uint32_t i = 1; i < marks->count; i++)
        mr_profile_add(gpu->backend.profile, marks->names[i], 1e-9 * (double)(times[i] - times[i - 1]));
}

void mr_gpu_launch(mr_gpu *gpu, mr_kernel_id kernel, const char *label, mr_grid grid, size_t shared_bytes,
                   const void *arguments, size_t argument_bytes) {
    mr_stream_launch(gpu->stream, gpu->kernels[kernel], grid, KERNELS[kernel].threads, (uint32_t)shared_bytes,
                     arguments, argument_bytes);
    mr_gpu_mark(gpu, label);
}

void mr_gpu_fetch(mr_gpu *gpu, mr_address to, uint64_t offset, uint64_t bytes) {
    mr_k_copy copy = {.to = to, .from = gpu->host_address + offset, .pieces = mr_blocks(bytes, 16)};
    uint32_t blocks = MR_MIN(mr_blocks(copy.pieces, MR_K_FLAT_THREADS), 2 * gpu->info->multiprocessors);
    MR_LAUNCH(gpu, copy_pieces, "from the host", blocks, 1, 0, copy);
}
