/* A prompt's dense products. */
#include "backend/gpu/pass.h"

#include <stdlib.h>
#include <string.h>

static size_t gemm_shared(uint32_t columns) {
    return sizeof(uint16_t) * MR_K_GEMM_STAGES * (MR_K_GEMM_ROWS + columns) * MR_K_GEMM_STRIDE;
}

void mr_prompt_expand(mr_gpu *gpu, const mr_projection *projection, mr_k_expand expand) {
    memcpy(expand.matrices, projection->matrices, sizeof expand.matrices);
    memcpy(expand.first_rows, projection->columns, sizeof expand.first_rows);
    expand.out = gpu->prompt.expanded;
    expand.rows = projection->columns[projection->count];
    MR_LAUNCH(gpu, expand, "unpacking weights", expand.rows / (MR_K_FLAT_THREADS / 32 * MR_K_TILE),
              mr_blocks(expand.stride, MR_K_CHUNK), 0, expand);
}

/* A wide block reads a quarter less than the two narrow ones that take its place on a multiprocessor, but
 * leaves more of a small product's last round idle. */
static bool wide_is_faster(const mr_gpu *gpu, const mr_k_gemm *gemm, uint64_t strips) {
    uint32_t count = gpu->info->multiprocessors;
    uint64_t wide = mr_divide_up(strips * mr_blocks(gemm->columns, 256), count);
    uint64_t narrow = mr_divide_up(strips * mr_blocks(gemm->columns, 128), count);
    const char *k = getenv("K_WIDE");
    if (k)
        return atoi(k);
    return gemm_shared(256) <= gpu->info->shared_bytes && 5 * wide < 3 * narrow;
}

void mr_prompt_multiply(mr_gpu *gpu, const char *label, mr_k_gemm gemm) {
    gemm.weights = gpu->prompt.expanded;
    gemm.rows = gpu->batch->rows;
    uint32_t strips = mr_blocks(gemm.rows, MR_K_GEMM_ROWS), slices = gemm.stride / gemm.depth;
    uint32_t narrow = strips * mr_blocks(gemm.columns, 128);
    if (gemm.mixed)
        MR_LAUNCH(gpu, gemm_mix, label, narrow, 1, gemm_shared(128), gemm);
    else if (wide_is_faster(gpu, &gemm, (uint64_t)strips * slices))
        MR_LAUNCH(gpu, gemm_wide, label, strips * mr_blocks(gemm.columns, 256), slices, gemm_shared(256),
                  gemm);
    else
        MR_LAUNCH(gpu, gemm_narrow, label, narrow, slices, gemm_shared(128), gemm);
}

void mr_prompt_project(mr_gpu *gpu, const char *label, const mr_projection *projection, mr_address in,
                       mr_address out) {
    uint32_t stride = mr_padded(projection->matrices[0].cols);
    mr_prompt_expand(gpu, projection, (mr_k_expand){.stride = stride});
    mr_prompt_multiply(gpu, label,
                       (mr_k_gemm){.in = in,
                                   .out = out,
                                   .columns = projection->columns[projection->count],
                                   .stride = stride,
                                   .depth = stride});
}
