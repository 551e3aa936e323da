/* A roofline model of decode: the bytes that a token reads, over the bandwidth of where they are. */
#include "plan/forecast.h"

#include "experts/sizes.h"

#include <math.h>
#include <string.h>

/* Makers give a chip bandwidth in step with its multiprocessors, within a factor of 1.5. The clocks that
 * drivers report are no better a guide, as they leave out how many bits a tick carries. */
#define MULTIPROCESSOR_BANDWIDTH 11e9
#define RADEON_WORKGROUP_BANDWIDTH 19e9
#define DISK_BANDWIDTH 2e9
#define LAYER_SECONDS 40e-6 /* between its kernels */
#define PASS_SECONDS 50e-6  /* to start a pass and send its result on */
/* A cache with a share s of the experts misses about (1 - s) to this power of the picks, which fits the hit
 * rates in bench/README.md. */
#define MISS_POWER 5

double mr_forecast_bandwidth(const mr_device_info *gpu) {
    const bool radeon = strncmp(gpu->target, "gfx", 3) == 0 && !gpu->integrated;
    return MR_MAX(gpu->multiprocessors, 1) * (radeon ? RADEON_WORKGROUP_BANDWIDTH : MULTIPROCESSOR_BANDWIDTH);
}

static double miss_rate(const moraine_plan *plan, uint32_t absent) {
    return absent ? pow((double)absent / plan->experts, MISS_POWER) : 0;
}

double mr_forecast_token_seconds(const mr_weights *weights, const mr_device_info *gpu,
                                 const moraine_plan *plan) {
    double picked = 0;
    for (uint32_t layer = plan->first_layer; layer < plan->first_layer + plan->layers; layer++)
        picked += (double)mr_bytes_in_layer(weights, layer) * weights->dims.experts_used;
    const double on_disk = miss_rate(plan, plan->experts_on_disk);
    const double on_cpu = plan->integrated ? on_disk : miss_rate(plan, plan->experts - plan->experts_in_vram);
    return PASS_SECONDS + plan->layers * LAYER_SECONDS +
           ((double)plan->vram_dense + picked * (1 - on_cpu)) / mr_forecast_bandwidth(gpu) +
           picked * (on_cpu / MR_CPU_BANDWIDTH + on_disk / DISK_BANDWIDTH);
}
