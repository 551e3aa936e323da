/* Expert placement: how many experts live in VRAM, in RAM and on disk, and what the prefix cache and further
 * sequences get, once the context and the micro-batch are known to fit. */
#ifndef MR_PLAN_PLACEMENT_H
#define MR_PLAN_PLACEMENT_H

#include "plan/budget.h"

/* Fills in the totals, and the counts of an engine at rest. */
void mr_plan_add_up(const mr_planner *p, const mr_plan_sizes *sizes, moraine_plan *plan);
/* The whole plan, for a context and a micro-batch that pass mr_plan_fits. */
moraine_plan mr_plan_place_experts(const mr_planner *p, uint32_t context, uint32_t prefill);

#endif
