// The end of the MoE in decode, fused with hc_post. It waits for the CPU's experts, if there are any, and
// then:
//
//   y = sum over picks of weight * result + sigmoid(shared logit) * shared result
//   R[c] += w[c] y                                  R is [rows][streams][stride]
#include "common.h"

constexpr uint64_t TIMEOUT = 900 * 1000 * 1000; // nanoseconds: below any system's watchdog

// Whether the CPU has `pick`. It may be asked before the previous kernel has ended.
MR_DEVICE bool is_on_cpu(const mr_k_combine &a, int pick) {
    const Words4 bytes = load_early(a.routing->cpu_row + pick / 16 * 16);
    const uint32_t word = pick & 8   ? (pick & 4 ? bytes.v[3] : bytes.v[2])
                          : pick & 4 ? bytes.v[1]
                                     : bytes.v[0];
    return (word >> pick % 4 * 8 & 255) != MR_K_ON_GPU;
}

// Spins on the mailbox until the CPU has answered this layer, if the thread's pick is the CPU's. Returns
// false after a timeout, and from then on the pass's other waits return at once. The first look crosses PCIe
// while the GPU's experts still run.
MR_DEVICE bool await_cpu(const mr_k_combine &a) {
    const uint32_t seq_no = a.params->seq_no + a.layer, timed_out = load_early(a.timed_out).v[0];
    if (!is_on_cpu(a, block_y() * a.used + thread_id()) || timed_out)
        return true;
    const uint64_t start = nanoseconds();
    while (host_acquire(a.mailbox->answered[block_y()][block_x() % MR_K_ANSWER_LINES]) != seq_no)
        if (nanoseconds() - start > TIMEOUT)
            return false;
    return true;
}

// A thread takes four columns of row y. Experts are added in routing order, wherever they were computed.
template <int STREAMS>
MR_DEVICE void combine(const mr_k_combine &a) {
    const int stride = a.stride, used = a.used, row = block_y();
    const int column = 4 * (block_x() * MR_K_COMBINE_THREADS + thread_id());
    const int at = imin(column, stride - 4);
    const bool answered = thread_id() >= used || await_cpu(a);
    await_previous_kernel();
    if (!answered)
        *a.timed_out = 1;
    const bool times =
        block_x() == 0 && thread_id() == MR_K_COMBINE_THREADS - 1; // in a warp that has not spun
    const uint32_t computed_at = (uint32_t)nanoseconds();

    Floats4 results[MR_MAX_USED], streams[STREAMS];
    float weights[MR_MAX_USED];
    MR_UNROLL
    for (int i = 0; i < MR_MAX_USED; i++) {
        int pick = row * used + imin(i, used - 1);
        results[i] = load<Floats4>(a.results + pick * stride + at);
        weights[i] = a.routing->weights[pick];
    }
    MR_UNROLL
    for (int stream = 0; stream < STREAMS; stream++)
        streams[stream] = load<Floats4>(a.streams + (row * STREAMS + stream) * stride + at);
    const Floats4 shared = load<Floats4>(a.shared_results + row * stride + at);
    const Floats4 inject = STREAMS == 1 ? Floats4{{1}} : load<Floats4>(a.inject + row * STREAMS);
    const float shared_logit = a.shared_logits[row * a.logit_stride];

    const bool waits = a.routing->cpu_picks > 0;
    if (times && row == 0)
        a.stats->computed_at = computed_at;
    if (times && row == 0 && !waits)
        a.stats->answered_at = computed_at;
    if (waits) {
        int cpu_rows[MR_MAX_USED];
        MR_UNROLL
        for (int i = 0; i < MR_MAX_USED; i++)
            cpu_rows[i] = i < used ? (int)a.routing->cpu_row[row * used + i] : (int)MR_K_ON_GPU;
        sync_threads();
        MR_UNROLL
        for (int i = 0; i < MR_MAX_USED; i++) {
            if (times && cpu_rows[i] == 0)
                a.stats->answered_at = (uint32_t)nanoseconds();
            if (cpu_rows[i] != MR_K_ON_GPU && column < stride)
                results[i] =
                    host_load(reinterpret_cast<const Floats4 *>(a.cpu_out + cpu_rows[i] * stride + at));
        }
    }
    if (column >= stride)
        return;

    MR_UNROLL
    for (int j = 0; j < 4; j++) {
        float y = 0;
        MR_UNROLL
        for (int i = 0; i < MR_MAX_USED; i++)
            y = i < used ? fma_f32(weights[i], results[i].v[j], y) : y;
        y = fma_f32(sigmoid(shared_logit), shared.v[j], y);
        MR_UNROLL
        for (int stream = 0; stream < STREAMS; stream++)
            streams[stream].v[j] = fma_f32(inject.v[stream], y, streams[stream].v[j]);
    }
    MR_UNROLL
    for (int stream = 0; stream < STREAMS; stream++)
        store(a.streams + (row * STREAMS + stream) * stride + at, streams[stream]);
}

MR_EARLY_KERNEL(moe_combine, MR_K_COMBINE_THREADS, 1, mr_k_combine) {
    combine<MR_HC_STREAMS>(a);
}
MR_EARLY_KERNEL(moe_combine_single, MR_K_COMBINE_THREADS, 1, mr_k_combine) {
    combine<1>(a);
}
