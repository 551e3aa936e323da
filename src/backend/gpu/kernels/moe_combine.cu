// The end of the MoE in decode, fused with hc_post. It waits for the CPU's experts, if there are any, and
// then:
//
//   y = sum over picks of weight * result + sigmoid(shared logit) * shared result
//   R[c] += w[c] y                                  R is [rows][streams][stride]
#include "common.h"

constexpr uint64_t TIMEOUT = 900 * 1000 * 1000; // nanoseconds: below any system's watchdog

// Spins on the mailbox until the CPU has answered this layer. After one timeout, the pass's other waits
// return at once.
MR_DEVICE void await_cpu(const mr_k_combine &a, uint64_t start) {
    const uint32_t seq_no = a.params->seq_no + a.layer;
    if (*a.timed_out)
        return;
    while (host_acquire(&a.mailbox->answered) != seq_no) {
        if (nanoseconds() - start > TIMEOUT) {
            *a.timed_out = 1;
            return;
        }
    }
}

// A thread takes four columns of row y. Experts are added in routing order, wherever they were computed.
template <int STREAMS>
MR_DEVICE void combine(const mr_k_combine &a) {
    const int stride = a.stride, used = a.used, row = block_y();
    const int column = 4 * (block_x() * MR_K_COMBINE_THREADS + thread_id());
    const int at = imin(column, stride - 4);
    const uint64_t start = nanoseconds();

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
    if (waits) {
        if (thread_id() == 0)
            await_cpu(a, start);
        sync_threads();
    }
    if (block_x() == 0 && row == 0 && thread_id() == 0) {
        a.stats->computed_at = (uint32_t)start;
        a.stats->answered_at = (uint32_t)(waits ? nanoseconds() : start);
    }
    if (column >= stride)
        return;
    if (waits) {
        MR_UNROLL
        for (int i = 0; i < MR_MAX_USED; i++) {
            int cpu_row = i < used ? (int)a.routing->cpu_row[row * used + i] : (int)MR_K_ON_GPU;
            if (cpu_row != MR_K_ON_GPU)
                results[i] = host_load(reinterpret_cast<const Floats4 *>(a.cpu_out + cpu_row * stride + at));
        }
    }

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

MR_KERNEL(moe_combine, MR_K_COMBINE_THREADS, 1, mr_k_combine) {
    combine<MR_HC_STREAMS>(a);
}
MR_KERNEL(moe_combine_single, MR_K_COMBINE_THREADS, 1, mr_k_combine) {
    combine<1>(a);
}
