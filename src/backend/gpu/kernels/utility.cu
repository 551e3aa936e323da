// Small transfers. They are kernels because a copy call would queue behind the experts that are crossing
// PCIe.
#include "common.h"

MR_KERNEL(copy_buffer, MR_K_BLOCK_THREADS, 4, mr_k_copy) {
    const Floats4 *from = static_cast<const Floats4 *>(a.from);
    for (uint32_t i = block_x() * MR_K_BLOCK_THREADS + thread_id(); i < a.count;
         i += grid_x() * MR_K_BLOCK_THREADS)
        static_cast<Floats4 *>(a.to)[i] = host_load(from + i);
    if (!a.flag)
        return;
    host_fence();
    sync_block();
    if (thread_id() == 0)
        host_release(a.flag, *a.flag_value);
}

MR_KERNEL(store_word, WARP, 1, mr_k_store) {
    if (thread_id() == 0)
        *a.to = a.value;
}

MR_KERNEL(store_time, WARP, 1, mr_k_store) {
    if (thread_id() == 0)
        *a.to = nanoseconds();
}
