/* The memory plan for one GPU or none: the context length, the micro-batch (`prefill`), and how VRAM and RAM
 * are divided between dense weights, experts, KV cache and the prefix cache. A pure function of the model's
 * header, the hardware and the options. multi_gpu.h extends it to several GPUs. */
#ifndef MR_PLAN_PLAN_H
#define MR_PLAN_PLAN_H

#include "model/model.h"
#include "plan/ceilings.h"

/* `plan->device` and `plan->driver` point into `hardware->gpu`. MORAINE_ERROR_MEMORY means that the hardware,
 * within its ceilings, is too small for the model; MORAINE_ERROR_CONTEXT and MORAINE_ERROR_ARGUMENT, that
 * only the context or the prefill that was asked for is too large. After the first two, a `plan` that has a
 * mode is the least that would do. */
moraine_status mr_plan_make(const mr_model *model, const mr_hardware *hardware,
                            const moraine_options *options, moraine_plan *plan, moraine_error *error);
/* Gives a notice of what the user did not ask for and may trip over. */
void mr_plan_warn(const mr_model *model, const moraine_plan *plan, const moraine_options *options);

#endif
