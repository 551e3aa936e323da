// The portable kernels: each kernel that exchanges values between lanes, compiled once more over
// port_portable.h. They are the fallback for a GPU on which the self-test finds a fast kernel wrong. One
// kernel serves all types of weights.
#include "expert_args.h"
#include "format/types.h"
#include "mmq_args.h"
#include "port_portable.h"
#include "vision_args.h"

namespace portable {

#include "copies.h"
#include "delta_net.h"
#include "f16_pairs.h"
#include "hc_weights.h"
#include "kv_cache.h"
#include "matvec.h"
#include "spans.h"
#include "staging.h"
#include "tiles.h"
#include "top_k.h"

// The files' kernels become functions, and those that nothing calls are dropped.
#pragma push_macro("MR_KERNEL")
#undef MR_KERNEL
#define MR_KERNEL(name, threads, blocks, Arguments) MR_KERNEL_AS_FUNCTION(name, threads, Arguments)
#define MR_KERNEL_AS_FUNCTION(name, threads, Arguments)                                                      \
    [[maybe_unused]] constexpr int name##_threads = threads;                                                 \
    using name##_arguments = Arguments;                                                                      \
    [[maybe_unused]] MR_DEVICE void name(const Arguments &a)
#undef MR_EARLY_KERNEL
#define MR_EARLY_KERNEL MR_KERNEL
#undef MR_K_TUNED
#define MR_K_TUNED 0
#undef MR_K_GATE_TYPES
#undef MR_K_DOWN_TYPES
#define MR_K_GATE_TYPES(X)
#define MR_K_DOWN_TYPES(X)

#include "mmq_choice.h"

namespace attention_cu {
#include "attention.cu"
}
namespace delta_net_cu {
#include "delta_net.cu"
}
namespace delta_prefill_cu {
#include "delta_prefill.cu"
}
namespace dequantize_cu {
#include "dequantize.cu"
}
namespace expert_gemm_cu {
#include "expert_gemm.cu"
}
namespace expert_matvec_cu {
#include "expert_matvec.cu"
}
namespace gemm_cu {
#include "gemm.cu"
}
namespace hc_decode_cu {
#include "hc_decode.cu"
}
namespace hc_gemm_cu {
#include "hc_gemm.cu"
}
namespace hc_prefill_cu {
#include "hc_prefill.cu"
}
namespace indexer_cu {
#include "indexer.cu"
}
namespace matvec_cu {
#include "matvec.cu"
}
namespace mmq_cu {
#include "mmq.cu"
}
namespace moe_route_cu {
#include "moe_route.cu"
}
namespace moe_sort_cu {
#include "moe_sort.cu"
}
namespace mtp_cu {
#include "mtp.cu"
}
namespace ngram_cu {
#include "ngram.cu"
}
namespace rope_cu {
#include "rope.cu"
}
namespace rowwise_cu {
#include "rowwise.cu"
}
namespace vision_cu {
#include "vision.cu"
}

#pragma pop_macro("MR_KERNEL")

} // namespace portable

#define MR_PORTABLE(fallback, file, name)                                                                    \
    static_assert(portable::file##_cu::name##_threads <= portable::EXCHANGE_WORDS);                          \
    MR_KERNEL(portable_##name, portable::file##_cu::name##_threads, 1,                                       \
              portable::file##_cu::name##_arguments) {                                                       \
        portable::file##_cu::name(a);                                                                        \
    }
MR_K_PORTABLE_KERNELS(MR_PORTABLE)
