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
    auto find = [&](int input, int row, int copy) {
        if (!a.inject)
            return Target{a.out + input * a.out_stride + product.column + row, 0, 1};
        const int stream = (input << a.copy_bits) + copy;
        float *to = a.out + stream * a.out_stride + row;
        return Target{to, *to, a.inject[stream]};
    };
    multiply_tiles<N, ALL_PACKED>(product, block, a.in, a.rows, a.copy_bits, a.ahead,
                                  reinterpret_cast<float *>(shared_memory()), find);
}

MR_KERNEL(project_one, PROJECT_THREADS, 3, mr_k_project) {
    project<1, true>(a);
}
MR_KERNEL(project_few, PROJECT_THREADS, 2, mr_k_project) {
    project<4, true>(a);
}
MR_KERNEL(project_any, PROJECT_THREADS, 2, mr_k_project) {
    project<2, false>(a);
}
