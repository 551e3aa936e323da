/* Which GEMM of prefill a GPU takes, as kernels/mmq_choice.h has it, and the shared memory of its blocks. */
#include "backend/gpu/ops.h"

#include <assert.h>
#include <string.h>

enum {
    RESERVED_SHARED = 1024, /* by NVIDIA's driver, for a block */
    AMD_SHARED = 32768,     /* of a block, for four waves on each SIMD */
};

bool mr_is_amd(const mr_gpu *gpu) {
    return strncmp(gpu->info->target, "gfx", 3) == 0;
}

/* The kernels' ASYNC_COPY. */
static bool copies_async(const mr_gpu *gpu) {
    return !mr_is_amd(gpu) && !strstr(gpu->info->target, "_75");
}

static bool is_tuned(const mr_gpu *gpu, const char *family) {
    return !(gpu->info->fallbacks & MR_PORTABLE_PREFILL) && strstr(gpu->info->target, family);
}

bool mr_mmq_dequantizes(const mr_gpu *gpu) {
    return is_tuned(gpu, "_90") || is_tuned(gpu, "gfx11") || is_tuned(gpu, "gfx12");
}

static bool takes_dot(const mr_gpu *gpu) {
    return is_tuned(gpu, "gfx10");
}

size_t mr_mmq_shared(const mr_gpu *gpu, mr_mmq_operands of, uint32_t block_tokens) {
    const bool dequant = of.form == MR_K_X16 && mr_mmq_dequantizes(gpu);
    const bool in_registers = dequant || takes_dot(gpu); /* where the weights are unpacked */
    const size_t stages = copies_async(gpu) ? 2 : 1, tiles = in_registers ? 0 : MR_K_MMQ_ROWS / MR_K_TILE;
    size_t chunks = 0;
    for (const mr_k_mmq_weights *part = of.parts; part < of.parts + of.count; part++)
        chunks = MR_MAX(chunks, part->pitch * (part->matrix.layout == MR_K_PACKED ? tiles : MR_K_MMQ_ROWS));
    if (dequant && mr_is_amd(gpu) && !of.dense && block_tokens > MR_K_MMQ_THIN_TOKENS)
        return (size_t)MR_K_MMQ_MOST_TOKENS * MR_K_DEQUANT_HALF_PITCH + chunks;
    if (dequant) {
        const size_t token = mr_is_amd(gpu) ? MR_K_DEQUANT_HIP_PITCH : MR_K_DEQUANT_CUDA_PITCH;
        return stages * block_tokens * token + MR_K_DEQUANT_SCRATCH + chunks;
    }
    const size_t unpacked = of.form == MR_K_INT8_FOR_Q2_0 || in_registers ? 0 : MR_K_MMQ_ROWS;
    return (stages * MR_K_MMQ_STEPS(block_tokens) * block_tokens + unpacked) * sizeof(mr_k_line) + chunks;
}

uint32_t mr_mmq_max_tokens(const mr_gpu *gpu, mr_mmq_operands of, bool thin) {
    const size_t limit = mr_launch_shared_limit(&gpu->kernels);
    assert(mr_mmq_shared(gpu, of, MR_TOKEN_TILE) <= limit); /* every type fits 64 KiB */
    if (thin || gpu->info->fallbacks & MR_PORTABLE_PREFILL) /* only the thin kernels have portable twins */
        return mr_mmq_shared(gpu, of, MR_K_MMQ_THIN_TOKENS) <= limit ? MR_K_MMQ_THIN_TOKENS : MR_TOKEN_TILE;
    /* On NVIDIA, a block alone on a multiprocessor leaves it idle a third of the time. */
    const size_t budgets[] = {
        mr_is_amd(gpu) ? AMD_SHARED : gpu->info->multiprocessor_shared_bytes / 2 - RESERVED_SHARED, limit};
    const uint32_t most = mr_mmq_dequantizes(gpu) || takes_dot(gpu) ? MR_K_MMQ_MOST_TOKENS : MR_K_MMQ_TOKENS;
    for (size_t i = 0; i < MR_COUNT(budgets); i++)
        for (uint32_t tokens = most; tokens > MR_K_MMQ_THIN_TOKENS; tokens -= 2 * MR_TOKEN_TILE)
            if (mr_mmq_shared(gpu, of, tokens) <= MR_MIN(budgets[i], limit))
                return tokens;
    return MR_TOKEN_TILE;
}
