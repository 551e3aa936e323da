// The GPU's experts in a decode pass. An expert is read once for all rows that picked it, from VRAM or
// across PCIe alike.
#include "dot.h"

enum { GATE, UP, DOWN };

MR_DEVICE const uint8_t *part_of(const mr_k_job &job, const mr_k_product &part) {
    return job.expert + reinterpret_cast<uintptr_t>(part.matrix.data);
}

// Gate and up. The grid has a line of blocks for each job that there could be.
MR_KERNEL(experts_in, DOT_THREADS, 8, mr_k_moe) {
    const mr_k_job job = a.routing->jobs[block_y()];
    if (block_y() >= (int)a.routing->job_count)
        return;
    const int up = block_x() >= (int)a.routed[GATE].blocks;
    const mr_k_product &product = a.routed[up];
    WarpRows rows(product, part_of(job, product), block_x() - up * a.routed[GATE].blocks);
    warm_inputs(product, a.in, job.rows, (int)job.count);
    rows.multiply(a.in, job.rows, (int)job.count, [&](int input, int row, float sum, int lane) {
        if (lane == 0)
            a.hidden[(2 * byte_of(job.picks, input) + up) * a.hidden_stride + row] = sum;
    });
}

// Down, with the shared expert in the first line of blocks. Each block makes its own copy of the inputs while
// its weights arrive.
MR_KERNEL(experts_out, DOT_THREADS, 8, mr_k_moe) {
    const bool shared = block_y() == 0;
    const mr_k_product &product = shared ? a.shared_down : a.routed[DOWN];
    mr_k_job job = {nullptr, FIRST_ROWS + a.rows * a.used * 0x0101010101010101u, FIRST_ROWS, a.rows};
    if (!shared) {
        job = a.routing->jobs[block_y() - 1];
        if (block_y() > (int)a.routing->job_count)
            return;
    }
    if (block_x() >= (int)product.blocks)
        return;
    WarpRows rows(product, shared ? product.matrix.data : part_of(job, product), block_x());

    const int width = product.matrix.cols, stride = padded(width), count = (int)job.count;
    uint8_t *free = shared_memory() + MR_K_DOT_WARPS * product.staged;
    const mr_k_vectors in = {reinterpret_cast<float *>(free), reinterpret_cast<int8_t *>(free),
                             reinterpret_cast<mr_k_group *>(free + a.rows * stride), (uint32_t)stride};
    for (int start = 0; start < count * stride; start += 8 * DOT_THREADS) {
        const bool live = start + 8 * thread_id() < count * stride;
        const int at = live ? start + 8 * thread_id() : 0, input = at / stride, column = at % stride;
        const float *routed = a.hidden + 2 * byte_of(job.picks, input) * a.hidden_stride;
        const float *projected = a.projected + input * a.projected_stride;
        float gate[8], up[8];
        load_floats((shared ? projected + a.shared_gate_column : routed) + column, gate);
        load_floats((shared ? projected + a.shared_up_column : routed + a.hidden_stride) + column, up);
        MR_UNROLL
        for (int i = 0; i < 8; i++)
            gate[i] = column + i < width ? silu(gate[i]) * up[i] : 0;
        if (product.staged)
            store_codes(in, at, gate, live);
        else if (live)
            store_floats(in.values + at, gate);
    }
    sync_block();

    rows.multiply(in, FIRST_ROWS, count, [&](int input, int row, float sum, int lane) {
        if (lane == 0)
            a.results[byte_of(job.picks, input) * a.in.stride + row] = sum;
    });
}
