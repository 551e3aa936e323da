/* The inside of mr_experts, for the files that run it: cache.c, slabs.c, shelves.c, misses.c, waves.c and
 * experts.c. */
#ifndef MR_EXPERTS_INTERNAL_H
#define MR_EXPERTS_INTERNAL_H

#include "backend/gpu/gpu.h"
#include "experts/experts.h"
#include "experts/policy/ranking.h"
#include "experts/policy/split.h"
#include "experts/sizes.h"
#include "experts/upload.h"

enum { MR_SLABS = 16 };

/* An allocation of VRAM that holds only experts. */
typedef struct mr_slab {
    mr_address address; /* 0 while it is given back */
    uint64_t bytes;
    uint32_t first_slot, end_slot;
} mr_slab;

/* A swap under way. While `saving` is set, the slot's tenant is still on its way to that bed. */
typedef struct mr_pending_swap {
    uint32_t slot, expert;
    mr_ram_slot *write_back;
} mr_pending_swap;

/* The experts in VRAM. Slots are cut once, for the most deserving first: in the slabs, and then from the
 * bottom of the back end's pool. */
typedef struct mr_vram_cache {
    mr_vram_slot *slots;
    uint32_t slot_count;
    uint32_t first_in_pool; /* the first slot in the pool */
    uint32_t usable;        /* the slots before the pool's floor */
    mr_slab slabs[MR_SLABS];
    uint32_t slab_count, slabs_held;
    mr_address *resident; /* by expert; 0 until its copy has landed */
    uint32_t resident_count;
    uint64_t resident_bytes;

    mr_swap *swaps; /* as chosen */
    mr_pending_swap *pending;
    mr_upload *uploads;
    uint32_t pending_count;
    mr_event *copied;
    uint32_t wait; /* passes until swaps are looked for again */
} mr_vram_cache;

/* The experts of one size, and the beds that take them. */
typedef struct mr_size_class {
    mr_ram_slot **slots;
    uint32_t bytes, experts;
    uint32_t count, cursor; /* of the beds whose region is held */
    uint32_t spare;         /* beds that are empty, or whose expert is in VRAM too */
    uint32_t reserved;      /* beds that an expert is on its way to */
    uint32_t on_disk;
} mr_size_class;

enum { MR_READ_AHEAD = 16 };

typedef struct mr_ram_cache {
    mr_size_class *classes, **of_layer;
    mr_ram_slot **slots;
    uint32_t class_count;
    uint32_t on_disk;      /* experts in neither VRAM nor RAM */
    uint32_t clock;        /* passes while any was */
    uint32_t gpu_resident; /* experts that the GPU computes where they lie */

    mr_reader *reader; /* while experts are read ahead */
    mr_read reads[MR_READ_AHEAD];
    mr_ram_slot *filling[MR_READ_AHEAD];
    uint32_t read_count, next_expert;
} mr_ram_cache;

enum { MR_STREAM_BUFFERS = 6 };

/* Experts of one layer that cross PCIe together, for a prompt. */
typedef struct mr_stream_buffer {
    mr_address address;
    uint32_t count;
    mr_upload uploads[MR_MAX_EXPERTS];
    uint64_t bytes; /* until its timing has been taken */
    mr_event *started, *filled, *consumed;
} mr_stream_buffer;

typedef struct mr_prefill_stream {
    mr_address workspace; /* 0 if every expert is in VRAM */
    uint64_t buffer_bytes;
    mr_stream_buffer ring[MR_STREAM_BUFFERS];
    uint32_t head, pending;
    uint32_t rows, layers_run;
    uint32_t *counts; /* [layers][experts] */
} mr_prefill_stream;

struct mr_experts {
    const mr_weights *weights;
    mr_device *device;
    mr_thread_pool *threads;
    mr_gpu *gpu;
    mr_address pool;
    uint64_t pool_bytes;
    mr_stream *copies;
    mr_store *store;
    mr_uploader *uploader;
    mr_ranking *ranking;
    mr_split *split;
    mr_cpu_experts *cpu;
    mr_vram_cache vram;
    mr_ram_cache ram;
    mr_prefill_stream prefill;

    char *profile;
    uint64_t fingerprint;
    bool cpu_only; /* the user wants no miss to cross PCIe */
    bool in_place; /* the GPU reaches pinned RAM as fast as its own */
    uint32_t mean_bytes;
    moraine_stats stats;
    double vram_asked_at;                  /* when the driver last said what the process takes, */
    uint32_t vram_asked_with;              /* and how many graphs there were */
    uint64_t loading_reads, loading_bytes; /* of the store's reads from the files */

    mr_miss_timing *timings; /* by layer, of the decode pass */
    bool drafting;           /* whether that is a draft pass */
    bool eager;              /* whether it runs as plain launches, for the disk's sake or the card's */
    int disk_trust;          /* such passes since the disk was last slow, less a penalty for that */
    moraine_error failure;   /* to read an expert for it */
    double pass_started, pass_seconds;
    uint32_t cpu_rows[MR_GPU_CPU_PICKS];
    mr_expert_task tasks[MR_MAX_EXPERTS];
};

/* Where the GPU computes an expert without a copy, or 0. */
static inline mr_address mr_gpu_resident(const mr_experts *e, uint32_t expert) {
    const mr_address resident = e->vram.resident[expert];
    return resident || !e->in_place ? resident : mr_store_host_copy(e->store, expert)->mapped;
}

static inline bool mr_all_gpu_resident(const mr_experts *e) {
    return e->ram.gpu_resident == mr_expert_total(e->weights);
}

static inline bool mr_is_on_disk(const mr_experts *e, uint32_t expert) {
    return !e->vram.resident[expert] && !mr_store_host_copy(e->store, expert)->ram;
}

static inline mr_size_class *mr_size_class_of(const mr_experts *e, uint32_t expert) {
    return e->ram.of_layer[expert / e->weights->dims.experts];
}

/* slabs.c */

/* Cuts the slots for the start of `order`, and moves the ids of that start to its end, last first: which is
 * the order in which experts need a home in RAM. */
moraine_status mr_vram_cache_plan(mr_experts *e, const mr_experts_config *config, uint32_t *order,
                                  moraine_error *error);
/* Once the experts have homes: allocates the pool and the slabs, and fills them. */
moraine_status mr_vram_cache_fill(mr_experts *e, const mr_experts_config *config, moraine_error *error);
void mr_vram_cache_free(mr_experts *e);

/* cache.c */

/* Empties the slots from `first` to before `end`. Their tenants get beds, as far as they deserve them. */
void mr_vram_cache_evict(mr_experts *e, uint32_t first, uint32_t end);
void mr_vram_cache_set_pool_limit(void *experts, uint64_t floor);
/* Takes the swaps under way a step further if their copies have landed, or with `wait`, to their end. */
void mr_vram_cache_collect(mr_experts *e, bool wait);
/* After a decode pass's last layer: starts swaps, if it is time to. */
moraine_status mr_vram_cache_adapt(mr_experts *e, moraine_error *error);

/* shelves.c */

/* Also tells the back end where every expert is. */
moraine_status mr_ram_cache_start(mr_experts *e, moraine_error *error);
void mr_ram_cache_free(mr_ram_cache *shelves);
/* `address` is 0 when the expert leaves VRAM. */
void mr_set_resident(mr_experts *e, uint32_t expert, mr_address address);
/* An empty bed for `expert`, or NULL. It is a spare one, or else that of an expert whose chance is below
 * `chance`. A pass may still read the latter, so it must ask with 0. */
mr_ram_slot *mr_ram_cache_reserve(mr_experts *e, uint32_t expert, float chance);
/* Ends the taking: `bed` now holds `expert`, or with MR_NO_EXPERT, nothing. */
void mr_ram_cache_commit(mr_experts *e, mr_ram_slot *bed, uint32_t expert);
/* Asks for an expert on disk to be read in the background. */
void mr_ram_cache_prefetch(mr_experts *e, uint32_t expert);
/* Between passes: starts those reads, and frees beds for the next pass's. */
void mr_ram_cache_maintain(mr_experts *e);
/* Gives what was read ahead its home, if it has come or with `wait`, when it does. */
void mr_ram_cache_collect(mr_experts *e, bool wait);

/* misses.c and waves.c: the rest of mr_gpu_handler */

bool mr_misses_begin(void *experts, bool draft, uint32_t rows, uint8_t *on_gpu);
void mr_misses_compute(void *experts, uint32_t layer, const uint32_t *choices, uint32_t picks,
                       mr_cpu_rows rows);
moraine_status mr_misses_end(void *experts, uint32_t rows, const mr_k_layer_stats *records,
                             const uint16_t *picks, moraine_error *error);

/* The VRAM that a prompt of `rows` rows borrows for its waves. */
uint64_t mr_prefill_stream_measure(const mr_weights *weights, uint32_t rows);
moraine_status mr_prefill_stream_begin(void *experts, uint32_t rows, moraine_error *error);
moraine_status mr_prefill_stream_run(void *experts, uint32_t layer, const uint32_t *counts,
                                     moraine_error *error);
void mr_prefill_stream_end(void *experts);

#endif
