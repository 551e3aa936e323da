/* Who computes a cache miss: the CPU, or the GPU once the expert has crossed PCIe. Pure: timings go in, and
 * decisions come out. "The link" is PCIe. */
#ifndef MR_EXPERTS_POLICY_SPLIT_H
#define MR_EXPERTS_POLICY_SPLIT_H

#include "base/error.h"

typedef struct mr_split mr_split;

/* What the timings have shown, worth keeping for the next start. */
typedef struct mr_split_rates {
    float link_seconds_per_byte;
    float cpu_seconds_per_byte;      /* of an expert that one row picked */
    float cpu_seconds_per_pick_byte; /* more, for each further row */
    uint32_t threads, best_threads;  /* the pool that they were measured with, and how much of it to use */
} mr_split_rates;

/* `pcie_fraction` fixes the GPU's share of the misses; if negative, the timings decide. `known` may be NULL.
 */
moraine_status mr_split_new(uint32_t threads, float pcie_fraction, const mr_split_rates *known,
                            mr_split **split, moraine_error *error);
void mr_split_free(mr_split *split);
mr_split_rates mr_split_get_rates(const mr_split *split);

/* One layer of a decode pass that had misses. Both times start when the routing is known. */
typedef struct mr_miss_timing {
    uint32_t expert_bytes;
    uint32_t on_gpu, on_cpu; /* missed experts */
    uint32_t cpu_picks;      /* rows that picked the CPU's experts */
    float gpu_seconds;       /* until the GPU had done its cached experts and its share of the misses */
    float total_seconds;     /* until it also had the CPU's rows */
    float cpu_seconds;       /* the CPU's own work, by the host's clock */
} mr_miss_timing;

void mr_split_observe_decode(mr_split *split, const mr_miss_timing *layers, uint32_t count);
/* Decides the next decode pass: on_gpu[m] of m missed experts cross PCIe, for m below `count`. Call it once
 * a pass: it explores now and then, and meets a fixed fraction on average. With `keeping`, a layer's first
 * expert to cross stays in VRAM. */
void mr_split_decode(mr_split *split, uint32_t expert_bytes, bool keeping, uint8_t *on_gpu, uint32_t count);
/* Likewise for a draft pass, which will not be observed: what seems best now, and a fixed fraction rounded.
 */
void mr_split_draft(mr_split *split, uint32_t expert_bytes, uint8_t *on_gpu, uint32_t count);
/* The threads that should compute misses in the next decode pass. Now and then that is a count on trial,
 * which the next mr_split_observe_decode judges. */
uint32_t mr_split_threads(const mr_split *split);

void mr_split_observe_copy(mr_split *split, uint64_t bytes, double seconds);
void mr_split_observe_cpu(mr_split *split, uint32_t expert_bytes, uint32_t experts, uint32_t picks,
                          double seconds);
/* One layer of prefill. `picks` has the rows that picked each missed expert, ascending, and
 * `queued_bytes` are already waiting for the link. Returns how many of the first the CPU should take. */
uint32_t mr_split_prefill(mr_split *split, uint32_t expert_bytes, const uint32_t *picks, uint32_t count,
                          uint64_t queued_bytes);

#endif
