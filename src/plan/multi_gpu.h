/* The memory plan for any number of GPUs: which layers each pipeline stage takes, and how the stages share
 * the RAM. Pure. engine/pipeline.h runs the result. */
#ifndef MR_PLAN_MULTI_GPU_H
#define MR_PLAN_MULTI_GPU_H

#include "plan/plan.h"
#include "prefix_cache/slots.h"

/* The GPU of each stage, in the order of their layers. One that is listed twice divides its VRAM between its
 * stages. */
typedef struct mr_gpu_list {
    uint32_t count; /* 0 when the CPU runs everything */
    uint32_t indices[MORAINE_MOST_GPUS];
    mr_device_info gpus[MORAINE_MOST_GPUS];
} mr_gpu_list;

/* The first stage that is on the same GPU as `stage`. */
static inline uint32_t mr_first_stage(const mr_gpu_list *list, uint32_t stage) {
    uint32_t first = 0;
    while (list->indices[first] != list->indices[stage])
        first++;
    return first;
}

/* What a plan for several GPUs points to. */
typedef struct mr_stage_plans {
    moraine_plan plans[MORAINE_MOST_GPUS];
    const moraine_plan *list[MORAINE_MOST_GPUS];
    char names[MORAINE_MOST_GPUS * (sizeof(((mr_device_info *)0)->name) + 3)];
} mr_stage_plans;

/* As mr_plan_make, whose `host.gpu` it fills in. `plan` points into `gpus` and `stages`. */
moraine_status mr_plan_stages(const mr_model *model, mr_hardware host, const mr_gpu_list *gpus,
                              const moraine_options *options, mr_stage_plans *stages, moraine_plan *plan,
                              moraine_error *error);

/* A stage's share of `amount`, in proportion to its layers. */
uint64_t mr_stage_share(const mr_weights *weights, const moraine_plan *stage, uint64_t amount);

#endif
