/* An engine's GPUs, each with its section of the model and its own experts. */
#ifndef MR_ENGINE_GPUS_H
#define MR_ENGINE_GPUS_H

#include "experts/experts.h"
#include "plan/multi_gpu.h"

typedef struct mr_stage {
    mr_device *device; /* the same in all places of one GPU */
    mr_experts *experts;
    mr_weights weights; /* if there are several */
} mr_stage;

/* Start from zeros, which stand for none. */
typedef struct mr_gpus {
    mr_gpu_list list;
    mr_stage_plans plans;
    mr_ram_guard guard; /* of their loading */
    mr_stage stages[MORAINE_MOST_GPUS];
    mr_layer *layers;     /* of the sections */
    mr_backend *pipeline; /* if there are several */
} mr_gpus;

/* Opens the GPUs whose indices `lineup` has, and describes them in `cards->lineup`. */
moraine_status mr_gpus_open(mr_gpus *cards, const mr_gpu_list *lineup, const moraine_options *options,
                            moraine_error *error);
/* Loads the model as `plan` says. `profile` is the file of what was learnt, or NULL. */
moraine_status mr_gpus_load(mr_gpus *cards, const mr_model *model, const moraine_plan *plan,
                            const moraine_options *options, mr_thread_pool *pool, mr_cpu_level level,
                            const char *profile, mr_backend **backend, moraine_error *error);
/* Undoes as much of those two as was done. The back end's states must be gone. */
void mr_gpus_close(mr_gpus *cards);

/* The experts in `place`, made usable from the calling thread. */
mr_experts *mr_gpus_experts(mr_gpus *cards, uint32_t place);

/* As those of mr_experts, for all together. */
void mr_gpus_stats(mr_gpus *cards, moraine_stats *stats);
void mr_gpus_tiers(const mr_gpus *cards, uint8_t *tiers);
moraine_status mr_gpus_settle(mr_gpus *cards, moraine_error *error);
moraine_status mr_gpus_save(mr_gpus *cards, moraine_error *error);

#endif
