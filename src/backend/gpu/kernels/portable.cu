// The kernels that use matrix instructions, once more without them, for a card on which the self-test finds
// those wrong. Their own source is compiled over a tile of shuffles and f32 arithmetic, which depends on no
// vendor's lane layout. One kernel serves all types of experts.
#include "args.h"
#include "format/types.h"
#include "port.h"
#include "vision_args.h"

#undef TILE_PAIRS

// These names hide port.h's from all that is included below.
namespace portable {

constexpr bool TILE_PAIRS = false;

MR_DEVICE int lane_half() {
    return thread_id() % WARP / 16;
}
MR_DEVICE int tile_row(int i) {
    return 8 * lane_half() + i;
}
MR_DEVICE int tile_col(int) {
    return thread_id() % 16;
}

// Of row lane % 16, the 8 values from k = 8 * (lane / 16) on.
struct OperandA {
    Words4 pairs;
};
using OperandB = OperandA;

MR_DEVICE OperandA load_a(const uint16_t *from, int stride) {
    return {*reinterpret_cast<const Words4 *>(from + thread_id() % 16 * stride + 8 * lane_half())};
}
MR_DEVICE OperandB load_b(const uint16_t *from, int stride) {
    return load_a(from, stride);
}
MR_DEVICE OperandB load_b_transposed(const uint16_t *from, int stride) {
    const uint16_t *column = from + 8 * lane_half() * stride + thread_id() % 16;
    OperandB b;
    MR_UNROLL
    for (int i = 0; i < 4; i++)
        b.pairs.v[i] = column[2 * i * stride] | (uint32_t)column[(2 * i + 1) * stride] << 16;
    return b;
}

MR_DEVICE Words4 rotated(const Words4 &words) {
    return {{words.v[1], words.v[2], words.v[3], words.v[0]}};
}

// The pairs pass through the first place in turn, so that the loop stays rolled and in registers.
template <class Unpack>
MR_DEVICE void multiply_tile(Tile &tile, OperandA a, OperandB b, Unpack unpack) {
    MR_ROLLED
    for (int pair = 0; pair < 8; pair++) {
        const int holders = pair / 4 * 16;
        const Floats2 y = unpack(shuffle(b.pairs.v[0], holders + tile_col(0)));
        MR_UNROLL
        for (int i = 0; i < 8; i++) {
            const Floats2 x = unpack(shuffle(a.pairs.v[0], holders + tile_row(i)));
            tile.v[i] = fused(x.v[1], y.v[1], fused(x.v[0], y.v[0], tile.v[i]));
        }
        a.pairs = rotated(a.pairs);
        b.pairs = rotated(b.pairs);
    }
}
MR_DEVICE void multiply_f16(Tile &tile, const OperandA &a, const OperandB &b) {
    multiply_tile(tile, a, b, [](uint32_t pair) {
        return Floats2{{f16_float(pair), f16_float(pair >> 16)}};
    });
}
MR_DEVICE void multiply_short(Tile &tile, const OperandA &a, const OperandB &b) {
    multiply_tile(tile, a, b, [](uint32_t pair) { return unpack_short(pair); });
}

#include "formats.h"
#include "pages.h"

// The files' kernels become functions, and those that nothing calls are dropped.
#pragma push_macro("MR_KERNEL")
#undef MR_KERNEL
#define MR_KERNEL(name, threads, blocks, Arguments) [[maybe_unused]] MR_DEVICE void name(const Arguments &a)
#undef MR_K_GATE_TYPES
#undef MR_K_DOWN_TYPES
#define MR_K_GATE_TYPES(X)
#define MR_K_DOWN_TYPES(X)

namespace dense {
#include "gemm.cu"
}
namespace routed {
#include "expert_gemm.cu"
}
namespace heads {
#include "attention.cu"
}
namespace indexer {
#include "select.cu"
}
namespace vision {
#include "vision.cu"
}

#pragma pop_macro("MR_KERNEL")

} // namespace portable

#define MR_PORTABLE(name, threads, Arguments, body)                                                          \
    MR_KERNEL(portable_##name, threads, 1, Arguments) {                                                      \
        portable::body(a);                                                                                   \
    }

MR_PORTABLE(gemm_wide, 256, mr_k_gemm, dense::gemm_wide)
MR_PORTABLE(gemm_narrow, 128, mr_k_gemm, dense::gemm_narrow)
MR_PORTABLE(gemm_mix, 128, mr_k_gemm, dense::gemm_mix)
MR_PORTABLE(patch_in, MR_K_PATCH_THREADS, mr_k_expert_gemm, routed::patch_in_any)
MR_PORTABLE(patch_out, MR_K_PATCH_THREADS, mr_k_expert_gemm, routed::patch_out_any)
MR_PORTABLE(attend_f16, MR_K_ATTEND_THREADS, mr_k_attention, heads::attend_f16)
MR_PORTABLE(attend_int8, MR_K_ATTEND_THREADS, mr_k_attention, heads::attend_int8)
MR_PORTABLE(attend_densely_f16, MR_K_DENSE_THREADS, mr_k_attention, heads::attend_densely_f16)
MR_PORTABLE(attend_densely_int8, MR_K_DENSE_THREADS, mr_k_attention, heads::attend_densely_int8)
MR_PORTABLE(vision_attend, MR_K_VISION_THREADS, mr_k_vision_attention, vision::vision_attend)
MR_PORTABLE(score_blocks, MR_K_ATTEND_THREADS, mr_k_attention, indexer::score_blocks)
