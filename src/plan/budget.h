/* The inside of the plan: its ceilings, and what a certain context and prefill take. */
#ifndef MR_PLAN_BUDGET_H
#define MR_PLAN_BUDGET_H

#include "model/model.h"
#include "plan/ceilings.h"

typedef struct mr_planner {
    const mr_model *model;
    const mr_hardware *hardware;
    const moraine_options *options;
    moraine_plan fixed; /* the fields that depend on neither the context nor the prefill */
    uint64_t expert_bytes, largest_expert, smallest_expert;
    uint64_t ram_usable; /* by the plan and the page cache together */
} mr_planner;

/* What a plan with a certain context and prefill takes. */
typedef struct mr_plan_sizes {
    moraine_plan plan;
    uint64_t sequence; /* at its full length */
    uint64_t stream_buffers;
    uint64_t mapped_dense; /* weights that the CPU needs in the page cache */
    uint64_t checkpoint_bytes, page_bytes;
    uint64_t base; /* of the memory that holds sequences, what is taken before any */
} mr_plan_sizes;

mr_planner mr_planner_start(const mr_model *model, const mr_hardware *hardware,
                            const moraine_options *options);
mr_plan_sizes mr_plan_measure(const mr_planner *p, uint32_t context, uint32_t prefill);
/* The RAM that a plan cannot do without, beside what mr_plan_room counts. */
uint64_t mr_plan_min_ram(const moraine_plan *plan);
/* What sequences, prompts and experts share: VRAM beyond the dense weights, or else RAM. */
uint64_t mr_plan_room(const mr_planner *p, const mr_plan_sizes *l);
/* The experts that VRAM may hold: on unified memory none, as the GPU finds them in RAM. */
uint32_t mr_plan_max_cached(const mr_planner *p);
bool mr_plan_all_in_vram(const mr_planner *p, const mr_plan_sizes *l);
/* The most that one sequence and its prompts take from the room. */
uint64_t mr_plan_peak_use(const mr_planner *p, const mr_plan_sizes *l);
bool mr_plan_fits(const mr_planner *p, uint32_t context, uint32_t prefill);

#endif
