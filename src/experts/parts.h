/* The inside of mr_experts, for the files that run it: cache.c, misses.c, waves.c and experts.c. */
#ifndef MR_EXPERTS_PARTS_H
#define MR_EXPERTS_PARTS_H

#include "backend/gpu/gpu.h"
#include "experts/experts.h"
#include "experts/feeder.h"
#include "experts/ranking.h"
#include "experts/sizes.h"
#include "experts/split.h"

/* The experts in VRAM. Slots are cut once, from the bottom of the pool and for the most deserving first. */
typedef struct mr_cache {
    mr_slot *slots;
    uint32_t slot_count;
    uint32_t usable;      /* the slots below the floor */
    mr_address *resident; /* by expert; 0 until its copy has landed */
    uint32_t resident_count;
    uint64_t resident_bytes;
    uint32_t on_disk; /* experts in neither VRAM nor RAM */

    mr_swap *swaps; /* under way */
    mr_delivery *deliveries;
    uint32_t swap_count;
    mr_event *landed;
    uint32_t wait; /* passes until swaps are looked for again */
} mr_cache;

enum { MR_WAVES = 6 };

/* Experts of one layer that cross PCIe together, for a prompt. */
typedef struct mr_wave {
    mr_address buffer;
    uint32_t count;
    mr_delivery deliveries[MR_MAX_EXPERTS];
    uint64_t bytes; /* until its timing has been taken */
    mr_event *started, *filled, *consumed;
} mr_wave;

typedef struct mr_waves {
    mr_address loan; /* 0 if every expert is in VRAM */
    uint64_t wave_bytes;
    mr_wave ring[MR_WAVES];
    uint32_t head, pending;
    uint32_t rows, layers_run;
    uint32_t *counts; /* [layers][experts] */
} mr_waves;

struct mr_experts {
    const mr_weights *weights;
    mr_device *device;
    mr_pool *threads;
    mr_gpu *gpu;
    mr_address pool;
    mr_stream *copies;
    mr_store *store;
    mr_feeder *feeder;
    mr_ranking *ranking;
    mr_split *split;
    mr_cpu_experts *cpu;
    mr_cache cache;
    mr_waves waves;

    char *profile;
    uint64_t fingerprint;
    bool cpu_only; /* the user wants no miss to cross PCIe */
    uint32_t mean_bytes;
    moraine_stats stats;
    double vram_asked_at;     /* when the driver last said what the process takes, */
    uint32_t vram_asked_with; /* and how many graphs there were */
    uint64_t loading_reads;   /* of the store's reads from the files */

    mr_miss_timing *timings; /* by layer, of the decode pass */
    bool drafting;           /* whether that is a draft pass */
    double pass_started, pass_seconds;
    uint32_t cpu_rows[MR_GPU_CPU_PICKS];
    mr_expert_task tasks[MR_MAX_EXPERTS];
};

/* cache.c */

/* Cuts the slots for the start of `order`, and moves the ids of that start to its end, last first: which is
 * the order in which experts need a home in RAM. */
moraine_status mr_cache_plan(mr_experts *e, uint64_t pool_bytes, uint32_t max_cached, uint32_t *order,
                             moraine_error *error);
/* Once the experts have homes and the pool exists. */
moraine_status mr_cache_fill(mr_experts *e, const moraine_options *callbacks, moraine_error *error);
void mr_cache_free(mr_cache *cache);
void mr_cache_lend(void *experts, uint64_t floor);
/* Makes the swaps under way resident if they have landed, or with `wait`, when they do. */
void mr_cache_collect(mr_experts *e, bool wait);
/* After a decode pass's last layer: starts swaps, if it is time to. */
moraine_status mr_cache_adapt(mr_experts *e, moraine_error *error);

/* misses.c and waves.c: the rest of mr_gpu_handler */

bool mr_misses_begin(void *experts, bool draft, uint8_t *on_gpu);
void mr_misses_compute(void *experts, uint32_t layer, const uint32_t *choices, uint32_t picks,
                       mr_cpu_rows rows);
moraine_status mr_misses_end(void *experts, uint32_t rows, const mr_k_record *records, const uint16_t *picks,
                             moraine_error *error);

/* The VRAM that a prompt of `rows` rows borrows for its waves. */
uint64_t mr_waves_measure(const mr_weights *weights, uint32_t rows);
moraine_status mr_waves_begin(void *experts, uint32_t rows, moraine_error *error);
moraine_status mr_waves_run(void *experts, uint32_t layer, const uint32_t *counts, moraine_error *error);
void mr_waves_end(void *experts);

#endif
