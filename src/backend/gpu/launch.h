/* The kernels of one GPU: finding them by name, launching them on its compute stream, and profiling them. */
#ifndef MR_BACKEND_GPU_LAUNCH_H
#define MR_BACKEND_GPU_LAUNCH_H

#include "backend/backend.h"
#include "backend/gpu/kernels/args.h"
#include "backend/gpu/kernels/logits_args.h"
#include "backend/gpu/kernels/mmq_args.h"
#include "backend/gpu/kernels/vision_args.h"
#include "device/device.h"

/* X(name, threads in a block), for the kernels that do not depend on the type of the routed experts. */
// clang-format off
#define MR_KERNELS(X) \
    X(copy_buffer, MR_K_BLOCK_THREADS)                  X(store_word, 32) \
    X(store_time, 32)                                   X(dequantize_rows, MR_K_BLOCK_THREADS) \
    X(ngram_gate, MR_K_BLOCK_THREADS)                   X(ngram_convolve, MR_K_BLOCK_THREADS) \
    X(matvec_one, 32 * MR_K_MATVEC_WARPS)               X(matvec_two, 32 * MR_K_MATVEC_WARPS) \
    X(matvec_few, 32 * MR_K_MATVEC_WARPS)               X(matvec_many, 32 * MR_K_MATVEC_WARPS) \
    X(matvec_any, 32 * MR_K_MATVEC_WARPS)               X(hc_down, MR_K_HC_DOWN_THREADS) \
    X(hc_up_one, MR_K_HC_UP_THREADS)                    X(hc_up_any, MR_K_HC_UP_THREADS) \
    X(delta_step, MR_K_DELTA_THREADS) \
    X(delta_prepare, MR_K_BLOCK_THREADS)                X(delta_scan, MR_K_BLOCK_THREADS) \
    X(delta_scan_silu, MR_K_BLOCK_THREADS)              X(delta_replay, MR_K_DELTA_THREADS) \
    X(delta_speculate, MR_K_DELTA_THREADS)              X(delta_speculate_silu, MR_K_DELTA_THREADS) \
    X(mtp_input_hc, MR_K_MTP_THREADS)                   X(mtp_save_hidden, MR_K_MTP_THREADS) \
    X(rope_store_kv, MR_K_BLOCK_THREADS)                X(stage_kv, MR_K_BLOCK_THREADS) \
    X(attention_merge, MR_HEAD)                         X(attention_f16, MR_K_ATTEND_THREADS) \
    X(attention_int8, MR_K_ATTEND_THREADS)              X(indexer_score, MR_K_ATTEND_THREADS) \
    X(indexer_top_k, MR_K_SELECT_THREADS)               X(moe_route, 32 * MR_K_MATVEC_WARPS) \
    X(moe_combine, MR_K_COMBINE_THREADS)                X(dequantize, MR_K_BLOCK_THREADS) \
    X(gemm_wide, 256)                                   X(gemm_narrow, 128) \
    X(hc_post_norm, MR_K_HC_POST_THREADS) \
    X(hc_gemm_down, MR_K_HC_GEMM_THREADS)               X(hc_gemm_up, MR_K_HC_GEMM_THREADS) \
    X(hc_activate, MR_K_BLOCK_THREADS)                  X(swiglu_prefill, MR_K_BLOCK_THREADS) \
    X(moe_top_k, MR_K_BLOCK_THREADS)                    X(moe_sort, MR_K_BLOCK_THREADS) \
    X(rms_norm, MR_K_ROW_THREADS)                       X(control_vector, MR_K_ROW_THREADS) \
    X(swiglu_decode, MR_K_BLOCK_THREADS)                X(delta_step_silu, MR_K_DELTA_THREADS) \
    X(moe_combine_single, MR_K_COMBINE_THREADS) \
    X(residual_add, MR_K_BLOCK_THREADS)                 X(mtp_input_single, MR_K_MTP_THREADS) \
    X(attention_dense_f16, MR_K_DENSE_THREADS)          X(attention_dense_int8, MR_K_DENSE_THREADS) \
    X(logit_maxima, MR_K_TOP_THREADS)                   X(top_logits, MR_K_TOP_THREADS) \
    X(send_rows, MR_K_BLOCK_THREADS)                    X(receive_rows, MR_K_BLOCK_THREADS) \
    X(mmq, MR_K_MMQ_THREADS)                            X(mmq_thin, MR_K_MMQ_THREADS) \
    X(expert_gemm, MR_K_MMQ_THREADS)                    X(expert_gemm_thin, MR_K_MMQ_THREADS) \
    X(q2_0_expert_gemm, MR_K_MMQ_THREADS)               X(q2_0_expert_gemm_thin, MR_K_MMQ_THREADS) \
    X(quantize_rows, MR_K_BLOCK_THREADS) \
    X(vision_add, MR_K_VISION_THREADS)                  X(vision_gelu, MR_K_VISION_THREADS) \
    X(vision_rope, MR_K_VISION_THREADS)                 X(vision_attention, MR_K_VISION_THREADS)
// clang-format on

typedef enum mr_kernel_id {
#define MR_KERNEL_ID(name, threads) MR_KERNEL_##name,
    MR_KERNELS(MR_KERNEL_ID)
#undef MR_KERNEL_ID
        MR_KERNEL_COUNT
} mr_kernel_id;

typedef struct mr_gpu_kernel {
    mr_kernel *handle;
    uint32_t threads;
    uint32_t extra_shared; /* bytes of shared memory that a portable kernel needs beyond its caller's */
} mr_gpu_kernel;

/* The decode kernels for the types of one layer's routed experts. `in` is gate and up, and `out` is down. */
typedef struct mr_expert_kernels {
    mr_gpu_kernel in, out;
    int in_type, out_type; /* that each is made for, or -1 for the general kernel */
} mr_expert_kernels;

enum { MR_MAX_MARKS = 8192 };

/* A mark is a timestamp that a profiled pass takes after each kernel. It reads the GPU's own clock, so it
 * also works inside a graph. These are the labels of one pass's marks. */
typedef struct mr_marks {
    uint32_t count;
    const char *names[MR_MAX_MARKS];
} mr_marks;

typedef struct mr_launcher {
    mr_device *device;
    const mr_device_info *info;
    mr_stream *stream;
    mr_gpu_kernel by_id[MR_KERNEL_COUNT];
    mr_expert_kernels *experts; /* by layer */
    mr_marks *marks;            /* of the pass that is being profiled, or NULL */
    mr_address timestamps;      /* u64 [MR_MAX_MARKS], in VRAM */
} mr_launcher;

/* Finds the kernels for the first `layers` of `weights`. Free `kernels` after a failure too. */
moraine_status mr_launcher_init(mr_launcher *kernels, mr_device *device, mr_stream *stream,
                                const mr_weights *weights, uint32_t layers, moraine_error *error);
void mr_launcher_free(mr_launcher *kernels);
/* The most shared memory that a launch may ask for. */
uint32_t mr_launch_shared_limit(const mr_launcher *kernels);

static inline uint32_t mr_blocks(uint64_t items, uint64_t per_block) {
    return (uint32_t)mr_divide_up(items, per_block);
}

/* `label`, a string constant, names the kernel's time in a profile. */
void mr_launch(mr_launcher *kernels, mr_gpu_kernel kernel, const char *label, mr_grid grid,
               size_t shared_bytes, const void *arguments, size_t argument_bytes);
#define MR_LAUNCH_ID(kernels, id, label, x, y, shared_bytes, arguments)                                      \
    mr_launch(kernels, (kernels)->by_id[id], label, (mr_grid){x, y, 1}, shared_bytes, &(arguments),          \
              sizeof(arguments))
#define MR_LAUNCH(kernels, name, label, x, y, shared_bytes, arguments)                                       \
    MR_LAUNCH_ID(kernels, MR_KERNEL_##name, label, x, y, shared_bytes, arguments)

/* Launches kernel `name` if `condition` holds, and else `other`. */
#define MR_LAUNCH_EITHER(kernels, condition, name, other, label, x, y, shared_bytes, arguments)              \
    MR_LAUNCH_ID(kernels, (condition) ? MR_KERNEL_##name : MR_KERNEL_##other, label, x, y, shared_bytes,     \
                 arguments)

/* Copies between VRAM and mapped RAM with a kernel. Rounds `bytes` up to a multiple of 16. */
void mr_launch_copy(mr_launcher *kernels, const char *label, mr_address to, mr_address from, uint64_t bytes);

/* In a profiled pass, charges the time since the previous mark to `label`. */
void mr_launch_mark(mr_launcher *kernels, const char *label);
/* Adds the marks of a finished pass to `profile`. `scratch` is pinned RAM for MR_MAX_MARKS timestamps. */
void mr_marks_add_to_profile(const mr_launcher *kernels, const mr_marks *marks, uint64_t *scratch,
                             mr_profile *profile);

#endif
