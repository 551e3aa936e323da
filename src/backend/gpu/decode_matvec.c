/* The matrix-vector products of a decode pass: how each is divided among blocks and warps, and what it
 * prefetches. */
#include "backend/gpu/ops.h"

enum {
    MIN_WARPS = 10,       /* for each multiprocessor */
    MAX_RUN = 5,          /* of chunks, for a warp */
    PREFETCH_SHARE = 16,  /* a kernel prefetches at most 1/16 of the L2 cache */
    DRIVER_SHARED = 1024, /* bytes that CUDA adds to each block's */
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

typedef struct matvec_kernel {
    mr_kernel_id id;
    uint32_t rows; /* for a block */
    size_t shared;
} matvec_kernel;

/* All give a row the same bits. */
static matvec_kernel choose_kernel(const mr_gpu *gpu, const mr_projection *projection, uint32_t rows) {
    bool general = gpu->info->fallbacks & MR_PORTABLE_DECODE;
    for (uint32_t i = 0; i < projection->count; i++)
        general |= projection->matrices[i].layout != MR_K_PACKED;
    if (general)
        return (matvec_kernel){MR_KERNEL_matvec_any, MR_K_ANY_ROWS, MR_K_MATVEC_SHARED};
    if (rows <= 2)
        return (matvec_kernel){rows == 1 ? MR_KERNEL_matvec_one : MR_KERNEL_matvec_two, rows,
                               MR_K_MATVEC_SHARED};
    const size_t groups = (size_t)MR_DECODE_ROWS * mr_padded(projection->matrices[0].cols) / MR_K_GROUP;
    const size_t staged = MR_K_MATVEC_SHARED + groups * (MR_K_GROUP + sizeof(mr_k_group));
    if (rows > MR_K_FEW_ROWS && 2 * (staged + DRIVER_SHARED) <= gpu->info->multiprocessor_shared_bytes &&
        staged <= gpu->info->shared_bytes)
        return (matvec_kernel){MR_KERNEL_matvec_many, MR_DECODE_ROWS, staged};
    return (matvec_kernel){MR_KERNEL_matvec_few, MR_K_FEW_ROWS, MR_K_MATVEC_SHARED};
}

void mr_decode_matvec(mr_gpu *gpu, const char *label, const mr_projection *projection, mr_k_matvec matvec) {
    const matvec_kernel kernel = choose_kernel(gpu, projection, matvec.rows);
    uint32_t blocks = 0;
    matvec.in.stride = mr_padded(projection->matrices[0].cols);
    for (uint32_t i = 0; i < MR_K_MATRICES; i++) {
        if (i < projection->count) {
            /* In reverse order: the small matrices come last in a projection, and would delay its end. */
            uint32_t from = projection->count - 1 - i;
            matvec.parts[i] = mr_matvec_plan(gpu, projection->matrices[from]);
            matvec.parts[i].column = projection->columns[from];
            blocks += mr_matvec_blocks(&matvec.parts[i]);
        }
        matvec.ends[i] = blocks;
    }

    /* A large matvec would evict from L2 what its first blocks prefetch. */
    if (projection->end - projection->matrices[0].data < gpu->info->l2_bytes / 2)
        matvec.prefetch = mr_decode_prefetch(gpu, projection->end);
    mr_launch(&gpu->kernels, gpu->kernels.by_id[kernel.id], label,
              (mr_grid){mr_blocks(matvec.rows, kernel.rows), blocks, 1}, kernel.shared, &matvec,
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
