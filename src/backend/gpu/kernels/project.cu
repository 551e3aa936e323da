// Dense matrices by the rows of a decode pass. Fetching code from afar costs as much as a small product, so
// the usual cases have kernels that hold nothing else.
#include "product.h"

template <int N, bool ALL_PACKED>
MR_DEVICE void project(const mr_k_project &a) {
    int which = 0, block = block_x();
    MR_UNROLL
    for (int i = 0; i < MR_K_MATRICES - 1; i++) {
        if (block_x() >= (int)a.ends[i]) {
            which = i + 1;
            block = block_x() - a.ends[i];
        }
    }
    const mr_k_product &product = a.products[which];
    if (a.inject && thread_id() < (int)a.rows * MR_STREAMS) {
        prefetch_near(a.out + thread_id() * a.out_stride + block * product.tiles * MR_K_TILE);
        prefetch_near(a.inject);
    }
    static_assert(MR_STREAMS == 1 << 2, "a copy of each result for each stream");
    multiply_tiles<N, ALL_PACKED>(product, block, a.in, a.rows, a.inject ? 2 : 0,
                                  reinterpret_cast<float *>(shared_memory()),
                                  [&](int input, int row, int copy, float sum) {
                                      if (a.inject) {
                                          int stream = input * MR_STREAMS + copy;
                                          float *to = a.out + stream * a.out_stride + row;
                                          *to = fused(a.inject[stream], sum, *to);
                                      } else {
                                          a.out[input * a.out_stride + product.column + row] = sum;
                                      }
                                  });
}

MR_KERNEL(project_one, PROJECT_THREADS, 4, mr_k_project) {
    project<1, true>(a);
}
MR_KERNEL(project_few, PROJECT_THREADS, 3, mr_k_project) {
    project<4, true>(a);
}
MR_KERNEL(project_any, PROJECT_THREADS, 2, mr_k_project) {
    project<2, false>(a);
}
