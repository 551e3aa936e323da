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

    uint32_t waiting = 0;
    for (uint32_t pick = 0; pick < mailbox->picks; pick++)
        waiting |= 1U << mailbox->choices[pick] % MR_DECODE_ROWS;
    for (uint32_t row = 0; row < MR_DECODE_ROWS; row++)
        for (uint32_t line = 0; waiting >> row & 1 && line < MR_K_ANSWER_LINES; line++)
            __atomic_store_n(mailbox->answered[row][line], gpu->pass.seq_no + layer, __ATOMIC_RELEASE);
    mailbox->served = gpu->pass.seq_no + layer;
}

void mr_mailbox_post_report(mr_gpu *gpu) {
    const mr_k_copy report = {
        .to = gpu->host_address + gpu->host_layout.report,
        .from = gpu->decode.report,
        .count = (uint32_t)(mr_lay_out_report(gpu->dims, gpu->pass.batch->rows, 0).end / 16),
        .flag = gpu->host_address + gpu->host_layout.mailbox + offsetof(mr_k_mailbox, posted),
        .flag_value = gpu->pass.inputs.params + offsetof(mr_k_pass_params, end_seq_no),
    };
    MR_LAUNCH(&gpu->kernels, copy_buffer, "device to host", 1, 1, 0, report);
}

bool mr_mailbox_serve_until(mr_gpu *gpu, const uint32_t *flag) {
    const mr_k_mailbox *mailbox = mr_host(gpu, gpu->host_layout.mailbox);
    const uint32_t layers = mr_gpu_layers(gpu->dims), end_seq_no = gpu->pass.seq_no + layers;
    for (uint32_t spins = 1; __atomic_load_n(flag, __ATOMIC_ACQUIRE) != end_seq_no; spins++) {
        const uint32_t number = posted(gpu);
        const uint32_t layer = number - gpu->pass.seq_no; /* an earlier pass's is far out of range */
        if (layer < layers && mailbox->served != number) {
            mr_mailbox_answer(gpu, layer);
            spins = 0;
        } else if (spins % SPINS_BETWEEN_CHECKS) {
            mr_spin_pause();
        } else if (mr_stream_done(gpu->stream)) {
            return __atomic_load_n(flag, __ATOMIC_ACQUIRE) == end_seq_no;
        } else {
            sched_yield();
        }
    }
    return true;
}

bool mr_mailbox_serve(mr_gpu *gpu) {
    const mr_k_mailbox *mailbox = mr_host(gpu, gpu->host_layout.mailbox);
    return mr_mailbox_serve_until(gpu, &mailbox->posted);
}
