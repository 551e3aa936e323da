/* The plan's arithmetic: what a certain context and micro-batch take, and whether that fits.
 *
 * The "room" is the memory that sequences, the prefill workspace and cached experts share: VRAM beyond the
 * dense weights and fixed buffers, or without a GPU, RAM. */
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
    uint64_t sequence; /* one sequence at its full length */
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
/* The size of the room. */
uint64_t mr_plan_room(const mr_planner *p, const mr_plan_sizes *sizes);
/* The experts that VRAM may hold: on unified memory none, as the GPU finds them in RAM. */
uint32_t mr_plan_max_cached(const mr_planner *p);
bool mr_plan_all_in_vram(const mr_planner *p, const mr_plan_sizes *sizes);
/* The most that one sequence and its prefill take from the room. */
uint64_t mr_plan_peak_use(const mr_planner *p, const mr_plan_sizes *sizes);
bool mr_plan_fits(const mr_planner *p, uint32_t context, uint32_t prefill);

#endif
