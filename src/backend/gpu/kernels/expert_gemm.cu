// The routed experts of prefill, as a grouped GEMM over picks that are sorted by expert:
//
//   hidden[slot]  = silu(gate u[row of slot]) * (up u[row of slot])        [slots][expert width]
//   results[slot] = down hidden[slot]                                      [slots][hidden size]
//
// Block (x, y) takes expert tile y, which is some of one expert's slots, and the x-th MR_K_MMQ_ROWS rows of
// down, or half as many of both gate and up.
#include "mmq_choice.h"

enum { GATE, UP, DOWN };
constexpr int HALF = MR_K_MMQ_ROWS / 2;

MR_DEVICE float scale_of(const mr_k_expert_gemm &a, int part) {
    return a.scales ? a.scales[3 * field(a.scaled.indices[block_y() / 2], block_y() % 2 * 16, 16) + part] : 1;
}

[[maybe_unused]] MR_DEVICE void store_bf16(uint8_t *to, float x) {
    store(to, (uint16_t)pack_bf16(x, 0));
}
MR_DEVICE void store_bf16(uint8_t *to, const Floats2 &x) {
    store(to, pack_bf16(x.v[0], x.v[1]));
}
MR_DEVICE void store_bf16(uint8_t *to, const Floats4 &x) {
    store(to, Words2{{pack_bf16(x.v[0], x.v[1]), pack_bf16(x.v[2], x.v[3])}});
}

// Gate and up meet in shared memory, 16 slots at a time. Eight threads then make a slot's line of hidden.
template <class Product>
MR_DEVICE void store_hidden(const mr_k_expert_gemm &a, Product &product, uint32_t first_slot) {
    constexpr int PITCH = MR_K_MMQ_HIDDEN_PITCH;
    const int slot = thread_id() / 8, column = thread_id() % 8 * 8;
    const uint32_t own = opaque(product.origin().token * PITCH + warp_id() * WARP + product.origin().row);
    sync_threads();
    MR_UNROLL
    for (int t = 0; t < product.TILES; t++) {
        if (16 * t >= product.tokens)
            break;
        float *buffer = reinterpret_cast<float *>(shared_memory()) + t % 2 * 16 * PITCH;
        product.emit_tile(
            t, [&](int token, int row, auto x) { store(buffer + own + (token - 16 * t) * PITCH + row, x); });
        sync_threads();
        const bool live = 16 * t + slot < product.tokens;
        const float *gate = buffer + (live ? slot : 0) * PITCH + column;
        float x[8];
        swiglu_octet(gate, gate + HALF, 8, x);
        store_octet(a.out, first_slot + 16 * t + slot, block_x() * HALF + column, x, live);
    }
}

template <class Product>
MR_DEVICE void store_results(const mr_k_expert_gemm &a, Product &product, uint32_t first_slot) {
    const int first_row = block_x() * MR_K_MMQ_ROWS + warp_id() * WARP;
    if (first_row >= padded(a.parts[0].matrix.rows))
        return;
    uint8_t *out = a.out.data + (size_t)first_slot * a.out.row_bytes + 2 * first_row;
    const uint32_t own = opaque(product.origin().token * a.out.row_bytes + 2 * product.origin().row);
    MR_UNROLL
    for (int t = 0; t < product.TILES; t++)
        product.emit_tile(t, [&](int slot, int row, auto x) {
            store_bf16(out + (own + slot * a.out.row_bytes) + 2 * row, x);
        });
}

// The types that have loops of their own, apart from Q2_0.
#define MR_TUNED_TYPES(X) X(IQ2_XXS) X(IQ2_XS) X(IQ2_S) X(IQ3_XXS) X(IQ3_S) X(IQ4_NL) X(Q4_K) X(Q5_1) X(MXFP4)

template <int TOKENS>
MR_DEVICE void run_any_type(const mr_k_expert_gemm &a, Mmq<TOKENS, false> &product) {
    const uint32_t type = a.parts[0].matrix.type;
    if (a.in.form == MR_K_X16)
        return product.template run_f16<true>();
#define MR_CASE(name)                                                                                        \
    if constexpr (MR_K_TUNED)                                                                                \
        if (type == MR_##name && type == a.parts[1].matrix.type)                                             \
            return product.template run_int8<MR_##name>(PlainChunks<MR_##name>(product.weights));
    MR_TUNED_TYPES(MR_CASE)
#undef MR_CASE
    product.template run_int8<ANY_TYPE>(PlainChunks<ANY_TYPE>(product.weights));
}

#if MR_K_WITH_DEQUANT
template <int TOKENS>
MR_DEVICE void run_any_type(const mr_k_expert_gemm &, DequantGemm<TOKENS, false> &product) {
    product.template run<PlainSource<true>>();
}
#elif MR_K_WITH_DOT
template <int TOKENS>
MR_DEVICE void run_any_type(const mr_k_expert_gemm &a, DotGemm<TOKENS, false> &product) {
    if (a.in.form == MR_K_X16)
        product.template run_f16<true>();
    else
        product.template run_plain<true>();
}
#endif

template <bool Q2_0, class Product>
MR_DEVICE void run_tile(const mr_k_expert_gemm &a, Product * = nullptr) {
    const mr_k_expert_tile tile = a.tiles[block_y()];
    const uint32_t first_slot = tile.slots >> 8;
    const bool down = !a.slot_rows;
    const int part = uniform_warp_id() * WARP / HALF;
    const int first_row = (down ? 2 * block_x() + part : block_x()) * HALF + uniform_warp_id() * WARP % HALF;
    Product product(
        a.parts[part], a.base + (size_t)tile.expert * 256,
        (uint32_t) reinterpret_cast<uintptr_t>(a.parts[part].matrix.data), first_row, a.in, tile.slots & 255,
        [&](int slot) { return down ? first_slot + slot : a.slot_rows[first_slot + slot]; }, a.block_tokens,
        0, padded(a.parts[0].matrix.cols));
    if constexpr (Q2_0)
        product.run_q2_0();
    else
        run_any_type(a, product);

    product.finish(scale_of(a, down ? DOWN : part));
    if (down)
        store_results(a, product, first_slot);
    else
        store_hidden(a, product, first_slot);
}

// A thin tile, of few slots, is bound by latency, so its kernels run at a higher occupancy.
MR_KERNEL(expert_gemm, MMQ_THREADS, 2, mr_k_expert_gemm) {
    with_product<WIDE_TOKENS, false>([&](auto *product) MR_INLINE_LAMBDA { run_tile<false>(a, product); });
}
MR_KERNEL(expert_gemm_thin, MMQ_THREADS, MR_MIN_BLOCKS(3, 48), mr_k_expert_gemm) {
    with_product<MR_K_MMQ_THIN_TOKENS, false>([&](auto *product)
                                                  MR_INLINE_LAMBDA { run_tile<false>(a, product); });
}
MR_KERNEL(q2_0_expert_gemm, MMQ_THREADS, 2, mr_k_expert_gemm) {
    run_tile<true, Int8Gemm<WIDE_TOKENS, false>>(a);
}
MR_KERNEL(q2_0_expert_gemm_thin, MMQ_THREADS, MR_MIN_BLOCKS(4, 33), mr_k_expert_gemm) {
    run_tile<true, Int8Gemm<MR_K_MMQ_THIN_TOKENS, false>>(a);
}
