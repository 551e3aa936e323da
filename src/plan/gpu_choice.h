/* Which of several GPUs `--devices auto` uses. Pure. */
#ifndef MR_PLAN_GPU_CHOICE_H
#define MR_PLAN_GPU_CHOICE_H

#include "plan/multi_gpu.h"

typedef struct mr_gpu_choice {
    mr_gpu_list list;
    /* If that fails: the indices of the other GPUs that could run the model alone, the fastest first. */
    uint32_t fallback_count, fallbacks[MORAINE_MOST_GPUS];
} mr_gpu_choice;

/* Starts from the GPU of `usable` that is fastest alone, and adds each of the others that helps. The fastest
 * comes last, where the output head and the MTP layer are. Gives a notice of each GPU that it leaves out. */
mr_gpu_choice mr_choose_gpus(const mr_model *model, mr_hardware host, const mr_gpu_list *usable,
                             const moraine_options *options);

#endif
