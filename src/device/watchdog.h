/* The display watchdog (TDR on Windows). A GPU that drives a display is reset if a kernel runs too long,
 * which on Windows is two seconds. On such a GPU, under either system, GEMMs and attention are launched in
 * parts.
 *
 * These times are calculated, not measured, for 8,192 rows on an RX 5500 XT that sustains 1 TFLOP/s:
 *
 *   Largest launch                            Whole   In parts
 *   A dense GEMM                              0.7 s   0.35 s
 *   Sparse attention, at any context          0.4 s   0.35 s
 *   Dense attention, at 262,144 tokens        35 s    0.35 s
 *   Routed experts, if all were in VRAM       0.5 s   not divided, so it grows with --prefill */
#ifndef MR_DEVICE_WATCHDOG_H
#define MR_DEVICE_WATCHDOG_H

#include "base/numbers.h"
#include "device/device.h"

/* A third of a second for a multiprocessor of an RX 5500 XT that runs at a tenth of its 16-bit peak. */
#define MR_WATCHDOG_FLOPS 32000000000ULL

/* How many rows of `row_flops` each one launch may take: a multiple of `step`, and at least that. */
static inline uint32_t mr_watchdog_rows(const mr_device_info *info, uint64_t row_flops, uint32_t step) {
    const uint64_t rows = info->launch_flops ? info->launch_flops / MR_MAX(row_flops, 1) : UINT32_MAX;
    return (uint32_t)MR_MAX(MR_MIN(rows, INT32_MAX) / step, 1) * step;
}

#endif
