/* The memory plan for any number of GPUs: which layers each takes, and how they share the RAM. Pure. */
#ifndef MR_PLAN_MULTI_GPU_H
#define MR_PLAN_MULTI_GPU_H

#include "plan/plan.h"
#include "prefix_cache/slots.h"

/* GPUs in the order of their layers. One that is there twice shares its VRAM with itself. */
typedef struct mr_gpu_list {
    uint32_t count; /* 0 when the CPU runs everything */
    uint32_t indices[MORAINE_MOST_GPUS];
    mr_device_info gpus[MORAINE_MOST_GPUS];
} mr_gpu_list;

/* The first place that the GPU in place `card` has. */
static inline uint32_t mr_first_stage(const mr_gpu_list *lineup, uint32_t card) {
    uint32_t place = 0;
    while (lineup->indices[place] != lineup->indices[card])
        place++;
    return place;
}

/* What a plan for several GPUs points to. */
typedef struct mr_stage_plans {
    moraine_plan plans[MORAINE_MOST_GPUS];
    const moraine_plan *list[MORAINE_MOST_GPUS];
    char names[MORAINE_MOST_GPUS * (sizeof(((mr_device_info *)0)->name) + 3)];
} mr_stage_plans;

/* As mr_plan_make, whose `host.gpu` it fills in. `plan` points into `lineup` and `cards`. */
moraine_status mr_plan_stages(const mr_model *model, mr_hardware host, const mr_gpu_list *lineup,
                              const moraine_options *options, mr_stage_plans *cards, moraine_plan *plan,
                              moraine_error *error);

/* That GPU's part of `amount`, by its layers. */
uint64_t mr_stage_share(const mr_weights *weights, const moraine_plan *card, uint64_t amount);

#endif
