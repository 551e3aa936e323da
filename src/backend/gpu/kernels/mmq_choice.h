// Which GEMM of prefill a target takes: mmq.h, dequant_gemm.h or dot_gemm.h. mmq_shared.c makes the same
// choice for the host. The simulator has the first two, and goes by the GPU that it imitates.
#ifndef MR_KERNELS_MMQ_CHOICE_H
#define MR_KERNELS_MMQ_CHOICE_H

#include "mmq.h"

#if MR_K_TUNED && (defined(MR_SIMULATED) || defined(__GFX11__) || defined(__GFX12__) ||                      \
                   (defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900))
#define MR_K_WITH_DEQUANT 1
#include "dequant_gemm.h"
#else
#define MR_K_WITH_DEQUANT 0
#endif

#if MR_K_TUNED && defined(__GFX10__)
#define MR_K_WITH_DOT 1
#include "dot_gemm.h"
template <int TOKENS, bool DENSE>
using Int8Gemm = DotGemm<TOKENS, DENSE>;
#else
#define MR_K_WITH_DOT 0
template <int TOKENS, bool DENSE>
using Int8Gemm = Mmq<TOKENS, DENSE>;
#endif

// On other targets, more tokens would spill registers.
constexpr int WIDE_TOKENS = MR_K_WITH_DEQUANT || MR_K_WITH_DOT ? MR_K_MMQ_MOST_TOKENS : MR_K_MMQ_TOKENS;

// nvcc would make a function of so large a `body`, and pass it the kernel's arguments by address.
#define MR_INLINE_LAMBDA __attribute__((always_inline))

// Calls `body` with a null pointer to the type of a warp's product.
template <int TOKENS, bool DENSE, class Body>
MR_DEVICE void with_product(Body body) {
#if !MR_K_WITH_DEQUANT
    body((Int8Gemm<TOKENS, DENSE> *)nullptr);
#elif defined(MR_SIMULATED)
    TILE_PAIRS ? body((Mmq<TOKENS, DENSE> *)nullptr) : body((DequantGemm<TOKENS, DENSE> *)nullptr);
#else
    body((DequantGemm<TOKENS, DENSE> *)nullptr);
#endif
}

#endif
