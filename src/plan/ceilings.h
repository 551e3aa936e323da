/* The hardware that a plan is for, and the most of its VRAM and RAM that the plan may take. */
#ifndef MR_PLAN_CEILINGS_H
#define MR_PLAN_CEILINGS_H

#include "backend/cpu/cpu.h"
#include "device/device.h"

typedef struct mr_hardware {
    const mr_device_info *gpu; /* NULL when the CPU runs everything */
    mr_cpu_level level;
    uint32_t threads; /* unless the options name a count */
    uint64_t ram_total, ram_available;
    uint32_t bulk_threads; /* if more, those that share prefill's misses with a GPU */
} mr_hardware;

static inline uint64_t mr_sub_or_zero(uint64_t bytes, uint64_t taken) {
    return bytes > taken ? bytes - taken : 0;
}

/* The ceilings of every plan for this hardware and these options. */
uint64_t mr_plan_ram_limit(const mr_hardware *hardware, const moraine_options *options);
uint64_t mr_plan_vram_limit(const mr_hardware *hardware, const moraine_options *options);
/* All of the system's RAM that a plan may take. */
static inline uint64_t mr_plan_ram_taken(const moraine_plan *plan) {
    return plan->ram_bytes + (plan->unified ? plan->vram_bytes : 0);
}

#endif
