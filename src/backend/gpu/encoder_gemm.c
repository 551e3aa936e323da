/* The GEMMs of the vision encoder: dequantise the weights to x16, choose the tile width, and launch. */
#include "backend/gpu/ops.h"
#include "device/watchdog.h"

static size_t gemm_shared(uint32_t columns) {
    return sizeof(uint16_t) * MR_K_GEMM_STAGES * (MR_K_GEMM_ROWS + columns) * MR_K_GEMM_STRIDE;
}

/* Whether tiles of 256 columns fit, and beat those of 128. Times are in tenths of a wide tile's. Two narrow
 * tiles share a multiprocessor, and read a third more than one wide tile. */
static bool takes_wide_tiles(const mr_gpu *gpu, uint64_t strips, uint32_t columns) {
    if (gemm_shared(256) > mr_launch_shared_limit(&gpu->kernels) ||
        4 * mr_round_up(columns, 256) > 5ULL * columns)
        return false;
    const uint32_t wide = mr_blocks(strips * mr_blocks(columns, 256), gpu->info->multiprocessors);
    const uint32_t narrow = mr_blocks(strips * mr_blocks(columns, 128), gpu->info->multiprocessors);
    return 10 * wide < 12 * (narrow / 2) + 8 * (narrow % 2);
}

void mr_encoder_gemm(mr_gpu *gpu, mr_k_dequantize weights, mr_address in, uint32_t rows, mr_address out) {
    mr_k_gemm gemm = {
        in, weights.out, out, rows, mr_padded(weights.matrix.rows), mr_padded(weights.matrix.cols)};
    MR_LAUNCH(&gpu->kernels, dequantize, "vision", gemm.columns / MR_K_PAD, gemm.stride / MR_K_GEMM_STEP, 0,
              weights);
    const uint32_t max_rows = mr_watchdog_rows(gpu->info, 2ULL * gemm.columns * gemm.stride, MR_K_GEMM_ROWS);
    for (uint32_t left = rows; left; left -= gemm.rows) {
        gemm.rows = MR_MIN(max_rows, left);
        const uint32_t strips = mr_blocks(gemm.rows, MR_K_GEMM_ROWS);
        const uint32_t width = takes_wide_tiles(gpu, strips, gemm.columns) ? 256 : 128;
        MR_LAUNCH_EITHER(&gpu->kernels, width == 256, gemm_wide, gemm_narrow, "vision",
                         strips * mr_blocks(gemm.columns, width), 1, gemm_shared(width), gemm);
        gemm.in += sizeof(uint16_t) * gemm.rows * gemm.stride;
        gemm.out += sizeof(float) * gemm.rows * gemm.columns;
    }
}
