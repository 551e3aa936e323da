// Routing in prefill: top-k, then a counting sort of the picks by expert, for the grouped GEMM of
// expert_gemm.cu. A pick's slot is its index in that order. The order within an expert varies from run to
// run, and no result depends on it. Also the transfer of rows to and from the experts that run on the CPU.
#include "top_k.h"

// A warp takes a row. It counts each expert's picks, and leaves a pick's rank within its expert in `slots`.
MR_KERNEL(moe_top_k, MR_K_BLOCK_THREADS, 4, mr_k_sort) {
    const size_t row = block_x() * (MR_K_BLOCK_THREADS / WARP) + warp_id();
    if (row >= a.rows)
        return;
    uint32_t *keys = reinterpret_cast<uint32_t *>(shared_memory()) + warp_id() * MR_K_TOP_K_WORDS;
    Choice choice = top_k_experts(a.logits + row * a.logit_stride, a.experts, a.used, keys);
    if (lane_id() >= (int)a.used)
        return;
    size_t pick = row * a.used + lane_id();
    a.chosen[pick] = choice.expert;
    a.weights[pick] = choice.weight;
    a.slots[pick] = atomic_add(a.counts + choice.expert, 1);
}

// Turns ranks into slots, once the host has given each expert its first slot. A thread takes a pick.
MR_KERNEL(moe_sort, MR_K_BLOCK_THREADS, 4, mr_k_sort) {
    const uint32_t pick = block_x() * MR_K_BLOCK_THREADS + thread_id();
    if (pick >= a.rows * a.used)
        return;
    uint32_t slot = a.slots[pick] + a.first_slots[a.chosen[pick]];
    a.slots[pick] = slot;
    a.slot_rows[slot] = pick / a.used;
}

// Gathers x16 rows as f32. A block takes a slot.
MR_KERNEL(send_rows, MR_K_BLOCK_THREADS, 4, mr_k_row_transfer) {
    const uint16_t *from = a.x16 + (size_t)(a.slot_rows ? a.slot_rows[block_x()] : block_x()) * a.stride;
    for (uint32_t column = 4 * thread_id(); column < a.stride; column += 4 * MR_K_BLOCK_THREADS) {
        Words2 pairs = load<Words2>(from + column);
        Floats2 low = unpack_x16(pairs.v[0]), high = unpack_x16(pairs.v[1]);
        store(a.floats + (size_t)block_x() * a.stride + column,
              Floats4{{low.v[0], low.v[1], high.v[0], high.v[1]}});
    }
}

// Converts the CPU's f32 results to bf16. A block takes a slot.
MR_KERNEL(receive_rows, MR_K_BLOCK_THREADS, 4, mr_k_row_transfer) {
    const size_t start = (size_t)block_x() * a.stride;
    for (uint32_t column = 4 * thread_id(); column < a.stride; column += 4 * MR_K_BLOCK_THREADS) {
        Floats4 x = host_load(reinterpret_cast<const Floats4 *>(a.floats + start + column));
        store(a.x16 + start + column, Words2{{pack_bf16(x.v[0], x.v[1]), pack_bf16(x.v[2], x.v[3])}});
    }
}
