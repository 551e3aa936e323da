/* How the streams get from one GPU's section of the layers to the next: through each one's pinned RAM, since
 * two drivers share none. Kernels do the copying, so a decode pass stays one graph. */
#include "backend/gpu/pass.h"

#include <string.h>

void mr_gpu_receive_streams(mr_gpu *gpu) {
    mr_gpu_fetch(gpu, gpu->buffers->streams, gpu->host_layout.streams,
                 mr_stream_bytes(gpu->dims, gpu->batch->rows));
}

void mr_gpu_send_streams(mr_gpu *gpu) {
    const mr_k_copy copy = {.to = gpu->host_address + gpu->host_layout.streams,
                            .from = gpu->buffers->streams,
                            .count = mr_blocks(mr_stream_bytes(gpu->dims, gpu->batch->rows), 16)};
    MR_LAUNCH(gpu, copy_buffer, "to the next GPU",
              MR_MIN(mr_blocks(copy.count, MR_K_BLOCK_THREADS), 2 * gpu->info->multiprocessors), 1, 0, copy);
}

void mr_gpu_copy_streams(mr_backend *to, const mr_backend *from, uint32_t rows) {
    const mr_gpu *next = (const mr_gpu *)to, *last = (const mr_gpu *)from;
    memcpy(mr_host(next, next->host_layout.streams), mr_host(last, last->host_layout.streams),
           mr_stream_bytes(next->dims, rows));
}
