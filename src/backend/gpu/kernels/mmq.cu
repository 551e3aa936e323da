// The dense projections of prefill: out = in W^T, for up to MR_K_MATRICES matrices by the same activations.
#include "mmq_choice.h"

// From x16 to lines. A thread takes an octet, and a block 32 rows of step y.
MR_KERNEL(quantize_rows, MR_K_BLOCK_THREADS, 4, mr_k_quantize) {
    const uint32_t row = block_x() * (MR_K_BLOCK_THREADS / 8) + thread_id() / 8;
    const uint32_t column = block_y() * MR_K_MMQ_STEP + thread_id() % 8 * 8;
    float x[8];
    widen<MR_F16>(load<Words4>(a.x16 + (size_t)imin(row, a.rows - 1) * a.stride + column), x);
    store_octet(a.out, row, column, x, row < a.rows);
}

template <int TOKENS>
MR_DEVICE void multiply(const mr_k_matrix &matrix, Mmq<TOKENS, true> &product) {
    if (matrix.type == MR_Q2_K) {
        product.template run_f16<false>();
    } else if (matrix.layout == MR_K_PLAIN) {
        product.template run_int8<ANY_TYPE>(PlainChunks<ANY_TYPE, false>(product.weights));
    } else if (!MR_K_TUNED && !is_float(matrix.type)) {
        product.template run_int8<ANY_TYPE>(PackedChunks<ANY_TYPE>(product.weights));
    } else {
        with_packed_type(matrix.type, [&](auto format) {
            constexpr int T = decltype(format)::TYPE;
            if constexpr (format.VALUES == 1)
                product.template run_packed_floats<T>();
            else if constexpr (MR_K_TUNED)
                product.template run_int8<T>(PackedChunks<T>(product.weights));
        });
    }
}

#if MR_K_WITH_DEQUANT
template <int TOKENS>
MR_DEVICE void multiply(const mr_k_matrix &matrix, DequantGemm<TOKENS, true> &product) {
    if (matrix.layout == MR_K_PLAIN)
        return product.template run<PlainSource<false>>();
    with_packed_type(matrix.type, [&](auto format) {
        constexpr int T = decltype(format)::TYPE;
        if constexpr (T == MR_F32 || (format.VALUES == 1 && TOKENS > MR_K_MMQ_THIN_TOKENS))
            product.template run<PackedFloatSource<T>>();
        else
            product.template run<PackedSource<T>>();
    });
}
#elif MR_K_WITH_DOT
template <int TOKENS>
MR_DEVICE void multiply(const mr_k_matrix &matrix, DotGemm<TOKENS, true> &product) {
    if (matrix.type == MR_Q2_K)
        product.template run_f16<false>();
    else if (matrix.layout == MR_K_PLAIN)
        product.template run_plain<false>();
    else
        with_packed_type(matrix.type,
                         [&](auto format) { product.template run_packed<decltype(format)::TYPE>(); });
}
#endif

// Block (x, y) takes some tokens and some rows of weights, counted through all matrices. z is either a slice
// of the columns (split-K), or a band of tokens, which keeps both operands of the running blocks in L2.
template <class Product>
MR_DEVICE void project(const mr_k_mmq &a, Product *) {
    const uint32_t first_token = block_z() * a.band_tokens + block_x() * a.block_tokens;
    const int slice = a.band_tokens ? 0 : block_z();
    if (first_token >= a.tokens)
        return;
    int which = 0, block = block_y();
    MR_UNROLL
    for (int i = 0; i < MR_K_MATRICES - 1; i++) {
        if (block_y() >= (int)a.ends[i]) {
            which = i + 1;
            block = block_y() - a.ends[i];
        }
    }
    const mr_k_matrix &matrix = a.parts[which].matrix;
    const int first_row = block * MR_K_MMQ_ROWS + uniform_warp_id() * WARP, begin = slice * a.depth;
    Product product(
        a.parts[which], matrix.data, 0, first_row,
        Product::INT8 && MR_K_TAKES_INT8(matrix.type) ? a.lines : a.x16,
        imin(a.block_tokens, a.tokens - first_token), [&](int token) { return first_token + token; },
        a.block_tokens, begin, imin(begin + a.depth, padded(matrix.cols)));
    multiply(matrix, product);

    if (first_row >= padded(matrix.rows))
        return;
    product.finish(matrix.scale);
    float *out = a.out + ((size_t)slice * a.rows + first_token) * a.out_stride + a.columns[which] + first_row;
    const uint32_t own = opaque(product.origin().token * a.out_stride + product.origin().row);
    MR_UNROLL
    for (int t = 0; t < product.TILES; t++)
        product.emit_tile(
            t, [&](int token, int row, auto x) { store(out + (own + token * a.out_stride) + row, x); });
}

MR_KERNEL(mmq, MMQ_THREADS, 2, mr_k_mmq) {
    with_product<WIDE_TOKENS, true>([&](auto *product) MR_INLINE_LAMBDA { project(a, product); });
}
MR_KERNEL(mmq_thin, MMQ_THREADS, 2, mr_k_mmq) {
    with_product<MR_K_MMQ_THIN_TOKENS, true>([&](auto *product) MR_INLINE_LAMBDA { project(a, product); });
}
