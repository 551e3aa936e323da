/* The structure of the expert cache, and the functions that its files share. */
#ifndef MR_EXPERTS_INTERNAL_H
#define MR_EXPERTS_INTERNAL_H

#include "backend/gpu/gpu.h"
#include "experts/experts.h"
#include "experts/policy/prefetch.h"
#include "experts/policy/ranking.h"
#include "experts/policy/split.h"
#include "experts/sizes.h"
#include "experts/upload.h"

enum { MR_SLABS = 16 };

/* An allocation of VRAM that holds only experts. */
typedef struct mr_slab {
    mr_address address; /* 0 while it is freed */
    uint64_t bytes;
    uint32_t first_slot, end_slot;
} mr_slab;

/* A swap in flight, which puts `expert` into `slot`. */
typedef struct mr_pending_swap {
    uint32_t slot, expert;
    mr_ram_slot *write_back; /* if set, the slot's occupant is first being copied there */
} mr_pending_swap;

/* The experts in VRAM. The slots' sizes are fixed at the start, for the experts that rank highest then. They
 * fill the slabs, and then the back end's pool from its bottom. */
typedef struct mr_vram_cache {
    mr_vram_slot *slots;
    uint32_t slot_count;
    uint32_t first_in_pool;
    uint32_t usable; /* the slots that end below the pool's limit */
    mr_slab slabs[MR_SLABS];
    uint32_t slab_count, slabs_held;
    mr_address *resident; /* by expert; 0 until its upload is complete */
    uint32_t resident_count;
    uint64_t resident_bytes;

    mr_swap *swaps; /* as the ranking chose them */
    mr_pending_swap *pending;
    mr_upload *uploads;
    uint32_t pending_count;
    mr_event *copied; /* follows the copies of the pending swaps */
    uint32_t wait;    /* decode passes until the next round of swaps */

    /* By layer, or NULL: the slot, empty and locked, to which passes copy an expert that crosses PCIe. */
    mr_vram_slot *reserved[MR_K_KEEPING_LAYERS];
    uint32_t reserved_count;
    uint32_t hand; /* the last slot that was sampled for a victim */
    uint32_t kept; /* experts that have stayed in such slots since the last round of swaps */
} mr_vram_cache;

/* The experts of one size, and the RAM slots for them. */
typedef struct mr_size_class {
    mr_ram_slot **slots; /* those whose region is allocated */
    uint32_t bytes, experts;
    uint32_t count, cursor; /* of `slots`, and where the next search among them starts */
    uint32_t spare;         /* slots that are empty, or whose expert is also in VRAM */
    uint32_t reserved;      /* slots that an expert is being copied to */
    uint32_t on_disk;       /* experts in neither VRAM nor RAM */
} mr_size_class;

enum { MR_READ_AHEAD = 16 };

/* The experts in RAM. */
typedef struct mr_ram_cache {
    mr_size_class *classes, **of_layer;
    mr_ram_slot **slots; /* the memory of the classes' lists */
    uint32_t class_count;
    uint32_t on_disk;      /* in all classes */
    uint32_t clock;        /* counts the decode passes with an expert on disk */
    uint32_t gpu_resident; /* experts that the GPU reads at full speed without a copy */

    /* Prefetching from the disk: reads[i] goes to filling[i]. */
    mr_reader *reader; /* once the reads have started */
    mr_read reads[MR_READ_AHEAD];
    mr_ram_slot *filling[MR_READ_AHEAD];
    uint32_t read_count, next_expert;
} mr_ram_cache;

enum { MR_STREAM_BUFFERS = 6 };

/* VRAM for missing experts of one layer, which cross PCIe together in prefill. */
typedef struct mr_stream_buffer {
    mr_address address;
    uint32_t count;
    mr_upload uploads[MR_MAX_EXPERTS];
    uint64_t bytes; /* of a transfer that has yet to be timed */
    mr_event *started, *filled, *consumed;
} mr_stream_buffer;

typedef struct mr_prefill_stream {
    mr_address workspace; /* of the ring; 0 if no expert is missing */
    uint64_t buffer_bytes;
    mr_stream_buffer ring[MR_STREAM_BUFFERS];
    uint32_t head, pending; /* the oldest buffer in use, and how many are */
    uint32_t rows, layers_run;
    mr_prefetch prefetch;
    bool waited;       /* the host has, in this layer, for experts that are not pinned */
    uint32_t *counts;  /* of the pass's picks: [layers][experts] */
    uint32_t *slot_of; /* by expert, for those in VRAM */
    mr_vram_slot
        *keep_in[MR_MAX_EXPERTS]; /* by index in this layer: where a streamed expert stays, or NULL */
} mr_prefill_stream;

struct mr_experts {
    const mr_weights *weights;
    mr_device *device;
    mr_thread_pool *threads;
    uint32_t cores; /* the first so many threads have one each */
    mr_gpu *gpu;
    mr_address pool;
    uint64_t pool_bytes;
    mr_stream *copies; /* for experts, beside the back end's compute stream */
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
    bool cpu_only;       /* the user wants no miss to cross PCIe */
    bool in_place;       /* an integrated GPU, which reads pinned RAM as fast as its own */
    uint32_t mean_bytes; /* of an expert */
    moraine_stats stats;
    double vram_asked_at;                  /* when the driver last said what the process takes, */
    uint32_t vram_asked_with;              /* and how many graphs there were */
    uint64_t loading_reads, loading_bytes; /* of the store's reads from the files */

    /* The decode pass. */
    mr_miss_timing *timings; /* by layer */
    bool drafting;
    bool eager;
    int disk_trust;        /* eager passes since the disk was last slow, less a penalty for that */
    moraine_error failure; /* to read an expert */
    double pass_started, pass_seconds;

    /* The CPU's share of one layer. */
    uint32_t cpu_rows[MR_GPU_CPU_PICKS];
    mr_expert_task tasks[MR_MAX_EXPERTS];
};

/* The address at which the GPU reads an expert at full speed, or 0 for a cache miss. */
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

/* ---- ram_cache.c. Each file calls only those that are listed before it. ---- */

/* Also fills the back end's expert table. */
moraine_status mr_ram_cache_start(mr_experts *e, moraine_error *error);
void mr_ram_cache_free(mr_ram_cache *ram);
/* Records that an expert has entered VRAM, or with `address` 0, left it. */
void mr_set_resident(mr_experts *e, uint32_t expert, mr_address address);
/* Reserves an empty slot for `expert`, or returns NULL. It takes a spare slot, or else evicts an expert whose
 * probability is below `probability`. A running pass may still read such an expert, so it must ask with 0. */
mr_ram_slot *mr_ram_cache_reserve(mr_experts *e, uint32_t expert, float probability);
/* Ends the reservation: `slot` now holds `expert`, or with MR_NO_EXPERT, nothing. */
void mr_ram_cache_commit(mr_experts *e, mr_ram_slot *slot, uint32_t expert);
/* Queues a background read of an expert that is on disk, if a slot is spare. */
void mr_ram_cache_prefetch(mr_experts *e, uint32_t expert);
/* Between passes: starts those reads, and evicts experts so that the next pass has spare slots. */
void mr_ram_cache_maintain(mr_experts *e);
/* Commits the prefetched experts if their reads are done, or with `wait`, once they are. */
void mr_ram_cache_collect(mr_experts *e, bool wait);
/* As mr_experts_yield_ram. No copy may be in flight. */
int64_t mr_ram_cache_shrink(mr_experts *e, int64_t bytes);

/* ---- keep_fetched.c ---- */

/* After a decode pass in which `expert` was the first of its layer to cross PCIe. */
void mr_keep_fetched(mr_experts *e, uint32_t expert);
/* Gives the reserved slots from `first` to before `end` back to the swaps. */
void mr_release_reserved(mr_experts *e, uint32_t first, uint32_t end);

/* ---- keep_streamed.c ---- */

/* Once the prefill pass has its workspaces. */
void mr_keep_streamed_begin(mr_experts *e);
/* Of the layer's `count` experts at `indices`, which are about to cross PCIe, decides which will stay. It
 * empties their slots, and notes them in `keep_in`. */
void mr_keep_streamed_choose(mr_experts *e, uint32_t layer, const uint32_t *counts, const uint32_t *indices,
                             uint32_t count);
/* Once an expert's upload is queued, and the layer's cached experts have been launched. */
void mr_keep_streamed(mr_experts *e, uint32_t expert);

/* ---- vram_cache.c ---- */

/* Evicts the experts of the slots from `first` to before `end`. They go to RAM, as far as it has room. */
void mr_vram_cache_evict(mr_experts *e, uint32_t first, uint32_t end);
void mr_vram_cache_set_pool_limit(void *experts, uint64_t limit);
/* Takes the pending swaps a step further if their copies are done, or with `wait`, to their end. */
void mr_vram_cache_collect(mr_experts *e, bool wait);
/* After a decode pass's last layer: starts a round of swaps, if one is due. */
moraine_status mr_vram_cache_adapt(mr_experts *e, moraine_error *error);

/* ---- decode_misses.c and prefill_stream.c: the rest of mr_gpu_handler ---- */

bool mr_misses_begin(void *experts, bool draft, uint32_t rows, uint8_t *on_gpu);
void mr_misses_compute(void *experts, uint32_t layer, const uint32_t *choices, uint32_t picks,
                       mr_cpu_rows rows);
moraine_status mr_misses_end(void *experts, uint32_t rows, const mr_k_layer_stats *layer_stats,
                             const uint16_t *picks, moraine_error *error);

/* The VRAM of the ring, in a pass of `rows` rows. */
uint64_t mr_prefill_stream_measure(const mr_weights *weights, uint32_t rows);
moraine_status mr_prefill_stream_begin(void *experts, uint32_t rows, moraine_error *error);
moraine_status mr_prefill_stream_run(void *experts, uint32_t layer, const uint32_t *counts,
                                     moraine_error *error);
void mr_prefill_stream_end(void *experts);

/* ---- vram_slabs.c ---- */

/* Makes slots for the first experts of `order`. Then it reorders `order` by the need for a RAM slot: the
 * uncached experts first, and then the cached ones, the last first. */
moraine_status mr_vram_cache_plan(mr_experts *e, const mr_experts_config *config, uint32_t *order,
                                  moraine_error *error);
/* Once the store is loaded: allocates the pool and the slabs, and fills the slots. */
moraine_status mr_vram_cache_fill(mr_experts *e, const mr_experts_config *config, moraine_error *error);
void mr_vram_cache_free(mr_experts *e);

#endif
