/* The host's side of a running pass: the GPU-CPU handshake for the experts that the CPU computes, and the
 * delivery of the logits.
 *
 * The mailbox (mr_k_mailbox) lies in pinned RAM, and each decode pass has a new `seq_no`. When layer l has
 * picks for the CPU, its routing kernel writes them and their inputs, and then posted = seq_no + l. The host,
 * which polls, writes the results and then answered = seq_no + l, for which the layer's last kernel waits.
 * After the last layer the GPU posts seq_no + layers.
 *
 * The logits are written straight to RAM and sampled on the CPU. The copy overlaps the matvec that makes
 * them, all threads share their first reading, and penalties and masks need no second implementation. */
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
        } else if (spins % SPINS_BETWEEN_CHECKS) {
            mr_spin_pause();
        } else if (mr_stream_done(gpu->stream)) {
            return posted(gpu) == gpu->pass.seq_no + layers;
        } else {
            sched_yield();
        }
    }
}

void mr_gpu_deliver_logits(mr_gpu *gpu, const uint32_t *wanted, uint32_t count, uint32_t first_row) {
    const size_t vocabulary = gpu->dims->vocabulary;
    const float *logits = mr_host(gpu, gpu->host_layout.logits);
    mr_stream_sync(gpu->stream);
    if (mr_device_check(gpu->device, &gpu->pass.failure) != MORAINE_OK)
        return;
    for (uint32_t i = 0; i < count; i++)
        gpu->pass.batch->on_logits(gpu->pass.batch->user, wanted[i],
                                   logits + (wanted[i] - first_row) * vocabulary);
}
