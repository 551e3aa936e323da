// Small copies and stores. They are kernels because a memcpy call would queue behind the experts that are
// crossing PCIe.
#include "common.h"

// A grid-stride copy of 16 bytes a thread, from or to pinned host memory.
MR_KERNEL(copy_buffer, MR_K_BLOCK_THREADS, 4, mr_k_copy) {
    const Floats4 *from = static_cast<const Floats4 *>(a.from);
    for (uint32_t i = block_x() * MR_K_BLOCK_THREADS + thread_id(); i < a.count;
         i += grid_x() * MR_K_BLOCK_THREADS)
        static_cast<Floats4 *>(a.to)[i] = host_load(from + i);
    if (!a.flag)
        return;
    host_fence();
    sync_threads();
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
