/* The memory plan: what goes where. A pure function of the model's header, the hardware and the options. */
#ifndef MR_PLAN_PLAN_H
#define MR_PLAN_PLAN_H

#include "backend/cpu/cpu.h"
#include "device/device.h"
#include "model/model.h"

typedef struct mr_hardware {
    const mr_device_info *gpu; /* NULL when the CPU runs everything */
    mr_cpu_level level;
    uint32_t threads; /* unless the options name a count */
    uint64_t ram_total, ram_available;
} mr_hardware;

enum { MR_IDLE_SLOTS = 2 }; /* states that stay after their jobs, as far as memory allows */

/* `plan->device` and `plan->driver` point into `hardware->gpu`. MORAINE_ERROR_MEMORY means that the hardware,
 * within its ceilings, is too small for the model; MORAINE_ERROR_CONTEXT and MORAINE_ERROR_ARGUMENT, that
 * only the context or the prefill that was asked for is too large. After the first two, a `plan` that has a
 * mode is the least that would do. */
moraine_status mr_plan_make(const mr_model *model, const mr_hardware *hardware,
                            const moraine_options *options, moraine_plan *plan, moraine_error *error);
/* Gives a notice of what the user did not ask for and may trip over. */
void mr_plan_warn(const mr_model *model, const moraine_plan *plan, const moraine_options *options);
/* The ceilings of every plan for this hardware and these options. */
uint64_t mr_plan_ram_limit(const mr_hardware *hardware, const moraine_options *options);
uint64_t mr_plan_vram_limit(const mr_hardware *hardware, const moraine_options *options);
/* All of the system's RAM that a plan may take. */
static inline uint64_t mr_plan_ram_taken(const moraine_plan *plan) {
    return plan->ram_bytes + (plan->unified ? plan->vram_bytes : 0);
}
/* What a sequence of `tokens` takes of `sequence_room`. */
uint64_t mr_plan_sequence(const moraine_plan *plan, uint32_t tokens);

#endif
