/* The GPU back end with its experts, on whichever GPU 0 is installed, for one rig at a time. */
#ifndef MR_TESTS_SUPPORT_RIG_GPU_H
#define MR_TESTS_SUPPORT_RIG_GPU_H

#include "experts/experts.h"
#include "support/suite.h"

typedef struct rig_gpu {
    float cached;        /* the share of the experts that VRAM may hold */
    float in_ram;        /* the share that has a home in RAM */
    float pcie_fraction; /* as in mr_experts_config */
    bool tight;          /* the pool is so small that sequences and prompts evict experts */

    mr_device *device;
    mr_pool *pool;
    mr_experts *experts;
    moraine_stats stats; /* of the last back end that was closed */
} rig_gpu;

/* `gpu` must outlive the target. */
suite_target rig_gpu_target(rig_gpu *gpu);

#endif
