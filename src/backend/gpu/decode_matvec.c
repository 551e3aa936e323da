/* The matrix-vector products of a decode pass: how each is divided among blocks and warps, and what it
 * prefetches. */
#include "backend/gpu/ops.h"

enum {
    MIN_WARPS = 10,      /* for each multiprocessor */
    MAX_RUN = 5,         /* of chunks, for a warp */
    PREFETCH_SHARE = 16, /* a kernel prefetches at most 1/16 of the L2 cache */
};

mr_k_prefetch mr_decode_prefetch(const mr_gpu *gpu, mr_address from) {
    return (mr_k_prefetch){from,
                           (uint32_t)MR_MIN(gpu->info->l2_bytes / PREFETCH_SHARE, gpu->dense.end - from)};
}

/* A small matrix is fastest with one chunk for each warp, so that none waits for memory twice. A large one
 * saturates memory anyway, and longer runs save the overhead of starting warps. */
mr_k_matvec_part mr_matvec_plan(const mr_gpu *gpu, mr_k_matrix matrix) {
    static const uint16_t choices[] = {1, 2, 5, MR_K_MATVEC_WARPS};
    const uint32_t tiles = mr_blocks(matrix.rows, MR_K_TILE), chunks = mr_blocks(matrix.cols, MR_K_CHUNK);
    const uint32_t enough = MIN_WARPS * gpu->info->multiprocessors;
    size_t choice = 0;
    while (choice + 1 < MR_COUNT(choices) && choices[choice] < chunks &&
           (tiles * choices[choice] < enough || chunks > (uint32_t)MAX_RUN * choices[choice]))
        choice++;
    return (mr_k_matvec_part){
        .matrix = matrix, .tiles = MR_K_MATVEC_WARPS / choices[choice], .warps = choices[choice]};
}

void mr_decode_matvec(mr_gpu *gpu, const char *label, const mr_projection *projection, mr_k_matvec matvec) {
    mr_kernel_id kernel = matvec.rows == 1 ? MR_KERNEL_matvec_one : MR_KERNEL_matvec_few;
    if (gpu->info->fallbacks & MR_PORTABLE_DECODE)
        kernel = MR_KERNEL_matvec_any;
    uint32_t blocks = 0;
    matvec.in.stride = mr_padded(projection->matrices[0].cols);
    for (uint32_t i = 0; i < MR_K_MATRICES; i++) {
        if (i < projection->count) {
            /* In reverse order: the small matrices come last in a projection, and would delay its end. */
            uint32_t from = projection->count - 1 - i;
            matvec.parts[i] = mr_matvec_plan(gpu, projection->matrices[from]);
            matvec.parts[i].column = projection->columns[from];
            blocks += mr_matvec_blocks(&matvec.parts[i]);
            kernel = projection->matrices[from].layout == MR_K_PACKED ? kernel : MR_KERNEL_matvec_any;
        }
        matvec.ends[i] = blocks;
    }
    const uint32_t block_rows = kernel == MR_KERNEL_matvec_any ? MR_K_ANY_ROWS : MR_K_FEW_ROWS;

    /* A large matvec would evict from L2 what its first blocks prefetch. */
    if (projection->end - projection->matrices[0].data < gpu->info->l2_bytes / 2)
        matvec.prefetch = mr_decode_prefetch(gpu, projection->end);
    mr_launch(&gpu->kernels, gpu->kernels.by_id[kernel], label,
              (mr_grid){mr_blocks(matvec.rows, block_rows), blocks, 1}, MR_K_MATVEC_SHARED, &matvec,
              sizeof matvec);
}

void mr_decode_matvec_batch(mr_gpu *gpu, const char *label, const mr_projection *projection,
                            mr_k_activations in) {
    mr_decode_matvec(gpu, label, projection,
                     (mr_k_matvec){.in = in,
                                   .out = gpu->pass.buffers->projected,
                                   .out_stride = projection->columns[projection->count],
                                   .rows = gpu->pass.batch->rows});
}
