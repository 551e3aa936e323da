/* The plan of an engine that wakes, when other programs may have taken VRAM since its first plan. */
#ifndef MR_PLAN_REPLAN_H
#define MR_PLAN_REPLAN_H

#include "plan/multi_gpu.h"

/* As mr_plan_stages, but it keeps the KV cache in RAM if VRAM no longer has room for the context and a fair
 * prefill chunk. A refusal is always MORAINE_ERROR_MEMORY, since the options are known to be sound. */
moraine_status mr_replan(const mr_model *model, mr_hardware host, const mr_gpu_list *gpus,
                         const moraine_options *options, mr_stage_plans *stages, moraine_plan *plan,
                         moraine_error *error);

#endif
