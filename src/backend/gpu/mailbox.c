/* The host's side of a running pass: the GPU-CPU handshake for the experts that the CPU computes.
 *
 * The mailbox (mr_k_mailbox) lies in pinned RAM, and each decode pass has a new `seq_no`. When layer l has
 * picks for the CPU, its routing kernel writes them and their inputs, and then posted = seq_no + l. The host,
 * which polls, writes the results and then answered = seq_no + l, for which the layer's last kernel waits.
 * After the last layer the GPU posts seq_no + layers. */
#include "backend/gpu/ops.h"

#include <sched.h>

enum { SPINS_BETWEEN_CHECKS = 1 << 13 }; /* asking the driver would delay an answer by microseconds */

static uint32_t posted(const mr_gpu *gpu) {
    const mr_k_mailbox *mailbox = mr_host(gpu, gpu->host_layout.mailbox);
    return __atomic_load_n(&mailbox->posted, __ATOMIC_ACQUIRE);
}

void mr_mailbox_answer(mr_gpu *gpu, uint32_t layer) {
    if (posted(gpu) != gpu->pass.seq_no + layer)
        return;
    mr_k_mailbox *mailbox = mr_host(gpu, gpu->host_layout.mailbox);
    mr_cpu_rows rows = {mr_host(gpu, gpu->host_layout.cpu_in), mr_host(gpu, gpu->host_layout.cpu_out),
                        gpu->stride};
    gpu->handler.compute_on_cpu(gpu->handler.context, layer, mailbox->choices, mailbox->picks, rows);
    __atomic_store_n(&mailbox->answered, gpu->pass.seq_no + layer, __ATOMIC_RELEASE);
}

/* One iteration of a spin wait. False once the GPU is idle or has failed. */
static bool keep_waiting(const mr_gpu *gpu, uint32_t spins) {
    if (spins % SPINS_BETWEEN_CHECKS)
        mr_spin_pause();
    else if (mr_stream_done(gpu->stream))
        return false;
    else
        sched_yield();
    return true;
}

bool mr_mailbox_serve(mr_gpu *gpu) {
    const uint32_t layers = mr_gpu_layers(gpu->dims);
    uint32_t next = gpu->pass.mode == MR_PASS_GRAPH ? 0 : layers;
    for (uint32_t spins = 1;; spins++) {
        uint32_t layer = posted(gpu) - gpu->pass.seq_no; /* an earlier pass's number is far out of range */
        if (layer == layers)
            return true;
        if (layer >= next && layer < layers) {
            mr_mailbox_answer(gpu, layer);
            next = layer + 1;
            spins = 0;
        } else if (!keep_waiting(gpu, spins)) {
            return posted(gpu) == gpu->pass.seq_no + layers;
        }
    }
}

bool mr_mailbox_await(mr_gpu *gpu, const uint32_t *flag) {
    const uint32_t end_seq_no = gpu->pass.seq_no + mr_gpu_layers(gpu->dims);
    for (uint32_t spins = 1; __atomic_load_n(flag, __ATOMIC_ACQUIRE) != end_seq_no; spins++)
        if (!keep_waiting(gpu, spins))
            return __atomic_load_n(flag, __ATOMIC_ACQUIRE) == end_seq_no;
    return true;
}
