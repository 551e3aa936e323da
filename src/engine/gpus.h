/* An engine's GPUs: for each pipeline stage, its device, its layers and its expert cache. A single GPU is one
 * stage, without a pipeline. */
#ifndef MR_ENGINE_GPUS_H
#define MR_ENGINE_GPUS_H

#include "engine/retained_gpus.h"
#include "plan/multi_gpu.h"

typedef struct mr_stage {
    mr_device *device; /* the same in all stages on one GPU */
    mr_experts *experts;
    mr_weights weights;         /* if there are several */
    mr_retained_stage retained; /* until it is loaded; without its `device` */
} mr_stage;

/* Start from zeros, which stand for no GPU. */
typedef struct mr_gpus {
    mr_gpu_list list;
    mr_stage_plans plans;
    mr_ram_guard guard; /* of their loading */
    mr_stage stages[MORAINE_MOST_GPUS];
    mr_layer *layers;     /* of the stages */
    mr_backend *pipeline; /* if there are several */
} mr_gpus;

/* Opens the GPUs whose indices `list` has, and describes them in `gpus->list`. It takes what is `retained` if
 * that is of the same GPUs, and otherwise frees it. */
moraine_status mr_gpus_open(mr_gpus *gpus, const mr_gpu_list *list, mr_retained_gpus *retained,
                            const moraine_options *options, moraine_error *error);
/* Loads the model as `plan` says. `profile` is the path of the expert profile, or NULL. */
moraine_status mr_gpus_load(mr_gpus *gpus, const mr_model *model, const moraine_plan *plan,
                            const moraine_options *options, mr_thread_pool *pool, mr_cpu_level level,
                            const char *profile, mr_backend **backend, moraine_error *error);
/* Undoes as much of those two as was done. The back end's states must be gone. */
void mr_gpus_close(mr_gpus *gpus);
/* In place of that, for loaded GPUs: frees their VRAM, and leaves `gpus` as zeros. */
void mr_gpus_suspend(mr_gpus *gpus, const moraine_plan *plan, mr_retained_gpus *retained);

/* A stage's expert cache, with its device bound to the calling thread. */
mr_experts *mr_gpus_experts(mr_gpus *gpus, uint32_t stage);

/* As those of mr_experts, for all together. */
void mr_gpus_stats(mr_gpus *gpus, moraine_stats *stats);
void mr_gpus_tiers(const mr_gpus *gpus, uint8_t *tiers);
moraine_status mr_gpus_settle(mr_gpus *gpus, moraine_error *error);
moraine_status mr_gpus_save(mr_gpus *gpus, moraine_error *error);

#endif
