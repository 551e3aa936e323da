/* The dense GEMMs of a prefill pass: dequantise the weights to x16, choose the tile width and the split-K,
 * and launch. */
#include "backend/gpu/ops.h"
#include "device/watchdog.h"

#include <math.h>
#include <string.h>

enum {
    MAX_SLICES = 16,
    SLICE_COST = 400, /* writing and summing a block's results takes as long as this much depth */
};

static size_t gemm_shared(uint32_t columns) {
    return sizeof(uint16_t) * MR_K_GEMM_STAGES * (MR_K_GEMM_ROWS + columns) * MR_K_GEMM_STRIDE;
}

void mr_gpu_dequantize(mr_gpu *gpu, const mr_k_dequantize *dequantize) {
    MR_LAUNCH(&gpu->kernels, dequantize, "dequantize weights",
              dequantize->rows / (MR_K_BLOCK_THREADS / 32 * MR_K_TILE),
              mr_blocks(dequantize->stride, MR_K_CHUNK), 0, *dequantize);
}

void mr_prefill_dequantize(mr_gpu *gpu, const mr_projection *projection, mr_k_dequantize dequantize) {
    memcpy(dequantize.matrices, projection->matrices, sizeof dequantize.matrices);
    memcpy(dequantize.first_rows, projection->columns, sizeof dequantize.first_rows);
    dequantize.out = gpu->pass.prefill.dequantized;
    dequantize.rows = projection->columns[projection->count];
    mr_gpu_dequantize(gpu, &dequantize);
}

/* The estimated time of a GEMM with tiles of 256 and of 128 columns, in tenths of a wide tile over the whole
 * depth. Two narrow tiles share a multiprocessor, and read a third more than one wide tile. */
static double wide_time(const mr_gpu *gpu, uint32_t rows, uint32_t columns, uint32_t slices) {
    uint64_t blocks = (uint64_t)mr_blocks(rows, MR_K_GEMM_ROWS) * mr_blocks(columns, 256) * slices;
    if (gemm_shared(256) > mr_launch_shared_limit(&gpu->kernels) ||
        4 * mr_round_up(columns, 256) > 5ULL * columns)
        return INFINITY; /* it does not fit, or too much of it would be padding */
    return 10.0 * mr_blocks(blocks, gpu->info->multiprocessors) / slices;
}

static double narrow_time(const mr_gpu *gpu, uint32_t rows, uint32_t columns, uint32_t slices) {
    uint64_t blocks = (uint64_t)mr_blocks(rows, MR_K_GEMM_ROWS) * mr_blocks(columns, 128) * slices;
    uint32_t rounds = mr_blocks(blocks, gpu->info->multiprocessors), pairs = rounds / 2;
    return (12.0 * pairs + 8.0 * (rounds % 2)) / slices;
}

static uint32_t max_launch_rows(const mr_gpu *gpu, uint32_t columns, uint32_t depth) {
    return mr_watchdog_rows(gpu->info, 2ULL * columns * depth, MR_K_GEMM_ROWS);
}

uint32_t mr_prefill_split_k(const mr_gpu *gpu, uint32_t columns, uint32_t depth, uint64_t max_columns) {
    const uint32_t rows = gpu->pass.batch->rows;
    if (rows >
        max_launch_rows(gpu, columns, depth)) /* only a GEMM without split-K can be launched in parts */
        return 1;
    uint32_t best = 1;
    double best_time = INFINITY;
    for (uint32_t slices = 1;
         slices <= MAX_SLICES && (slices == 1 || (uint64_t)slices * columns <= max_columns); slices++) {
        if (depth % (slices * MR_K_GEMM_STEP))
            continue;
        double time = fmin(wide_time(gpu, rows, columns, slices), narrow_time(gpu, rows, columns, slices)) *
                      (depth + SLICE_COST * slices);
        if (time < best_time) {
            best_time = time;
            best = slices;
        }
    }
    return best;
}

static void launch_gemm(mr_gpu *gpu, const char *label, mr_k_gemm gemm, uint32_t slices) {
    gemm.depth = gemm.stride / slices;
    uint32_t strips = mr_blocks(gemm.rows, MR_K_GEMM_ROWS), narrow = strips * mr_blocks(gemm.columns, 128);
    if (wide_time(gpu, gemm.rows, gemm.columns, slices) < narrow_time(gpu, gemm.rows, gemm.columns, slices))
        MR_LAUNCH(&gpu->kernels, gemm_wide, label, strips * mr_blocks(gemm.columns, 256), slices,
                  gemm_shared(256), gemm);
    else
        MR_LAUNCH(&gpu->kernels, gemm_narrow, label, narrow, slices, gemm_shared(128), gemm);
}

void mr_gpu_gemm(mr_gpu *gpu, const char *label, mr_k_gemm gemm, uint32_t slices) {
    const uint32_t max_rows = slices > 1 ? gemm.rows : max_launch_rows(gpu, gemm.columns, gemm.stride);
    for (uint32_t left = gemm.rows; left; left -= gemm.rows) {
        gemm.rows = MR_MIN(max_rows, left);
        launch_gemm(gpu, label, gemm, slices);
        gemm.in += sizeof(uint16_t) * gemm.rows * gemm.stride;
        gemm.out += sizeof(float) * gemm.rows * gemm.columns;
    }
}

void mr_prefill_gemm(mr_gpu *gpu, const char *label, mr_k_gemm gemm, uint32_t slices) {
    gemm.weights = gpu->pass.prefill.dequantized;
    gemm.rows = gemm.rows ? gemm.rows : gpu->pass.batch->rows;
    mr_gpu_gemm(gpu, label, gemm, slices);
}

void mr_prefill_linear(mr_gpu *gpu, const char *label, const mr_projection *projection, mr_address in,
                       mr_address out, uint32_t slices) {
    uint32_t stride = mr_padded(projection->matrices[0].cols);
    mr_prefill_dequantize(gpu, projection, (mr_k_dequantize){.stride = stride});
    mr_prefill_gemm(
        gpu, label,
        (mr_k_gemm){
            .in = in, .out = out, .columns = projection->columns[projection->count], .stride = stride},
        slices);
}
