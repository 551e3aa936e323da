/* What an unloaded engine keeps of its GPUs: for each pipeline stage, the experts in RAM and their profile,
 * and the device that has them pinned. */
#ifndef MR_ENGINE_RETAINED_GPUS_H
#define MR_ENGINE_RETAINED_GPUS_H

#include "experts/experts.h"

typedef struct mr_retained_stage {
    mr_device *device; /* suspended, and the same in all stages on one GPU; NULL once it is closed */
    uint32_t first_layer, layers;
    mr_experts_retained experts;
} mr_retained_stage;

/* Start from zeros. */
typedef struct mr_retained_gpus {
    uint32_t count, indices[MORAINE_MOST_GPUS];
    mr_retained_stage stages[MORAINE_MOST_GPUS];
} mr_retained_gpus;

uint64_t mr_retained_gpus_ram(const mr_retained_gpus *gpus);
/* What the drivers' contexts take. */
uint64_t mr_retained_gpus_vram(const mr_retained_gpus *gpus);
/* Marks the experts that are in RAM, in a table of [layers][per_layer]. */
void mr_retained_gpus_tiers(const mr_retained_gpus *gpus, uint32_t per_layer, uint8_t *tiers);
/* Frees at least `bytes` of experts, or all. Then it closes each device that has none left, or has failed. */
void mr_retained_gpus_shrink(mr_retained_gpus *gpus, uint64_t bytes);
/* Leaves zeros. */
void mr_retained_gpus_free(mr_retained_gpus *gpus);

#endif
