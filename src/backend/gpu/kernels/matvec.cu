// Decode's dense projections: up to MR_K_MATRICES matrices by the same few rows of activations.
//
//   out[t] = W x[t]                     x is [rows][cols], out is [rows][out_stride]
//   R[t][c] += w[t][c] * W x[t]         with `inject`: hc_post, fused into an output projection
//
// An instruction-cache miss costs as much as a small matvec, so the usual case, packed matrices, has kernels
// that hold no other code. Each unpacks a weight once for all its rows.
#include "matvec.h"

// Block (x, y) takes N rows of activations and the y-th set of tiles, counted through all matrices. Its
// neighbours in x take the same weights for the other rows, and find them in L2.
template <int N, bool ALL_PACKED>
MR_DEVICE void matvec(const mr_k_matvec &a) {
    const int first = N == 1 ? 0 : block_x() * N;
    int which = 0, block = block_y();
    MR_UNROLL
    for (int i = 0; i < MR_K_MATRICES - 1; i++) {
        if (block_y() >= (int)a.ends[i]) {
            which = i + 1;
            block = block_y() - a.ends[i];
        }
    }
    const mr_k_matvec_part &part = a.parts[which];
    auto find = [&](int input, int row, int copy) {
        input += first;
        if (!a.inject)
            return Target{a.out + input * a.out_stride + part.column + row, 0, 1};
        const int stream = (input << a.copy_bits) + copy;
        float *to = a.out + stream * a.out_stride + row;
        return Target{to, *to, a.inject[stream]};
    };
    matvec_tiles<N, N, ALL_PACKED>(part, block, rows_from(a.in, first), imin(a.rows - first, N), a.copy_bits,
                                   reinterpret_cast<float *>(shared_memory()), find, [&] {
                                       if (first == 0)
                                           prefetch_share<MATVEC_THREADS>(a.prefetch, block_y(),
                                                                          a.ends[MR_K_MATRICES - 1]);
                                   });
}

MR_EARLY_KERNEL(matvec_one, MATVEC_THREADS, 3, mr_k_matvec) {
    matvec<1, true>(a);
}
MR_EARLY_KERNEL(matvec_two, MATVEC_THREADS, 2, mr_k_matvec) {
    matvec<2, true>(a);
}
MR_EARLY_KERNEL(matvec_few, MATVEC_THREADS, 2, mr_k_matvec) {
    matvec<MR_K_FEW_ROWS, true>(a);
}
MR_EARLY_KERNEL(matvec_many, MATVEC_THREADS, 2, mr_k_matvec) {
    matvec<MR_DECODE_ROWS, true>(a);
}
MR_EARLY_KERNEL(matvec_any, MATVEC_THREADS, 2, mr_k_matvec) {
    matvec<MR_K_ANY_ROWS, false>(a);
}
