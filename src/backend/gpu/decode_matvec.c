/* A decode pass's dense products. */
#include "backend/gpu/pass.h"

enum {
    ENOUGH_WARPS = 10, /* for each multiprocessor */
    LONGEST_RUN = 5,   /* of chunks, for a warp */
    AHEAD_SHARE = 16,  /* a kernel draws in one part in this many of the cache */
};

mr_k_prefetch mr_decode_prefetch(const mr_gpu *gpu, mr_address from) {
    return (mr_k_prefetch){from, (uint32_t)MR_MIN(gpu->info->l2_bytes / AHEAD_SHARE, gpu->dense.end - from)};
}

/* A small matrix is quickest if each warp has one chunk, and none waits for memory twice. A large one keeps
 * memory busy anyway, and longer runs spare it the work of starting and ending warps. */
mr_k_matvec_part mr_matvec_plan(const mr_gpu *gpu, mr_k_matrix matrix) {
    static const uint16_t choices[] = {1, 2, 5, MR_K_MATVEC_WARPS};
    const uint32_t tiles = mr_blocks(matrix.rows, MR_K_TILE), chunks = mr_blocks(matrix.cols, MR_K_CHUNK);
    const uint32_t enough = ENOUGH_WARPS * gpu->info->multiprocessors;
    size_t choice = 0;
    while (choice + 1 < MR_COUNT(choices) && choices[choice] < chunks &&
           (tiles * choices[choice] < enough || chunks > (uint32_t)LONGEST_RUN * choices[choice]))
        choice++;
    return (mr_k_matvec_part){
        .matrix = matrix, .tiles = MR_K_MATVEC_WARPS / choices[choice], .warps = choices[choice]};
}

void mr_decode_matvec(mr_gpu *gpu, const char *label, const mr_projection *projection, mr_k_matvec project) {
    mr_kernel_id kernel = project.rows == 1 ? MR_KERNEL_matvec_one : MR_KERNEL_matvec_few;
    if (gpu->info->fallbacks & MR_PORTABLE_DECODE)
        kernel = MR_KERNEL_matvec_any;
    uint32_t blocks = 0;
    project.in.stride = mr_padded(projection->matrices[0].cols);
    for (uint32_t i = 0; i < MR_K_MATRICES; i++) {
        if (i < projection->count) {
            /* The small matrices come last in a projection, and would start last and finish last. */
            uint32_t from = projection->count - 1 - i;
            project.parts[i] = mr_matvec_plan(gpu, projection->matrices[from]);
            project.parts[i].column = projection->columns[from];
            blocks += mr_matvec_blocks(&project.parts[i]);
            kernel = projection->matrices[from].packed ? kernel : MR_KERNEL_matvec_any;
        }
        project.ends[i] = blocks;
    }
    const uint32_t each = kernel == MR_KERNEL_matvec_any ? MR_K_ANY_ROWS : MR_K_FEW_ROWS;

    /* A product that runs for many rounds of blocks would evict what its first ones draw in. */
    if (projection->end - projection->matrices[0].data < gpu->info->l2_bytes / 2)
        project.prefetch = mr_decode_prefetch(gpu, projection->end);
    mr_gpu_launch(gpu, gpu->kernels[kernel], label, (mr_grid){mr_blocks(project.rows, each), blocks, 1},
                  MR_K_MATVEC_SHARED, &project, sizeof project);
}

void mr_decode_matvec_batch(mr_gpu *gpu, const char *label, const mr_projection *projection,
                            mr_k_activations in) {
    mr_decode_matvec(gpu, label, projection,
                     (mr_k_matvec){.in = in,
                                   .out = gpu->buffers->projected,
                                   .out_stride = projection->columns[projection->count],
                                   .rows = gpu->batch->rows});
}
