// Dense matrices by the rows of a decode pass. Fetching code from afar costs as much as a small product, so
// the usual cases have kernels that hold nothing else.
#include "matvec.h"

// A block takes N rows. Its neighbours in x take the same weights for the other rows, and find them in the
// cache.
template <int N, bool ALL_PACKED>
MR_DEVICE void project(const mr_k_matvec &a) {
    const int first = N == 1 ? 0 : block_x() * N;
    int which = 0, block = block_y();
    MR_UNROLL
    for (int i = 0; i < MR_K_MATRICES - 1; i++) {
        if (block_y() >= (int)a.ends[i]) {
            which = i + 1;
            block = block_y() - a.ends[i];
        }
    }
    const mr_k_matvec_part &product = a.parts[which];
    auto find = [&](int input, int row, int copy) {
        input += first;
        if (!a.inject)
            return Target{a.out + input * a.out_stride + product.column + row, 0, 1};
        const int stream = (input << a.copy_bits) + copy;
        float *to = a.out + stream * a.out_stride + row;
        return Target{to, *to, a.inject[stream]};
    };
    multiply_tiles<N, N, ALL_PACKED>(product, block, rows_from(a.in, first), least(a.rows - first, N),
                                     a.copy_bits, reinterpret_cast<float *>(shared_memory()), find, [&] {
                                         if (first == 0)
                                             draw_in<PROJECT_THREADS>(a.prefetch, block_y(),
                                                                      a.ends[MR_K_MATRICES - 1]);
                                     });
}

MR_KERNEL(matvec_one, PROJECT_THREADS, 3, mr_k_matvec) {
    project<1, true>(a);
}
MR_KERNEL(matvec_few, PROJECT_THREADS, 2, mr_k_matvec) {
    project<MR_K_FEW_ROWS, true>(a);
}
MR_KERNEL(matvec_any, PROJECT_THREADS, 2, mr_k_matvec) {
    project<MR_K_ANY_ROWS, false>(a);
}
