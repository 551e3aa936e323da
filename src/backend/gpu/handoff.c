/* Pipeline parallelism: passing the residual streams from one stage's GPU to the next. They go through each
 * GPU's pinned RAM, since two drivers share none. Kernels do the copies, so a decode pass stays one graph. */
#include "backend/gpu/ops.h"

#include <string.h>

void mr_gpu_receive_streams(mr_gpu *gpu) {
    mr_gpu_fetch(gpu, gpu->pass.buffers->streams, gpu->host_layout.streams,
                 mr_stream_bytes(gpu->dims, gpu->pass.batch->rows));
}

void mr_gpu_send_streams(mr_gpu *gpu) {
    mr_launch_copy(&gpu->kernels, "to the next GPU", gpu->host_address + gpu->host_layout.streams,
                   gpu->pass.buffers->streams, mr_stream_bytes(gpu->dims, gpu->pass.batch->rows));
}

void mr_gpu_copy_streams(mr_backend *to, const mr_backend *from, uint32_t rows) {
    const mr_gpu *next = (const mr_gpu *)to, *previous = (const mr_gpu *)from;
    memcpy(mr_host(next, next->host_layout.streams), mr_host(previous, previous->host_layout.streams),
           mr_stream_bytes(next->dims, rows));
}
