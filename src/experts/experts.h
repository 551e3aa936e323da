/* The expert cache: a GPU back end together with the routed experts of its MoE layers, which need not fit in
 * VRAM. An expert is in VRAM, in RAM, in both, or only in the model's files.
 *
 *   vram_cache.c      the experts in VRAM: admission and eviction. Start here
 *   keep_fetched.c    admitting the misses that have crossed PCIe anyway
 *   vram_slabs.c      the VRAM behind them
 *   ram_cache.c       the experts in RAM, and prefetching from the disk
 *   ram_store.c       the RAM behind them
 *   decode_misses.c   a cache miss in decode: computed by the CPU, or by the GPU over PCIe
 *   prefill_stream.c  the misses of prefill, streamed through a ring of buffers
 *   upload.c          host-to-device copies
 *   reader.c          reads from the files
 *   policy/           the decisions, as pure functions, and the profile that saves their statistics */
#ifndef MR_EXPERTS_EXPERTS_H
#define MR_EXPERTS_EXPERTS_H

#include "backend/cpu/cpu.h"
#include "base/quota.h"
#include "device/device.h"
#include "experts/policy/profile.h"
#include "experts/ram_store.h"

typedef struct mr_experts mr_experts;

/* What the back end and the experts take. Pure, and monotonic in both limits. Sizes are bytes. */
typedef struct mr_experts_needs {
    uint64_t vram_dense, vram_work;             /* outside the pool */
    uint64_t sequence_base, sequence_per_token; /* of the pool, for each state */
    uint64_t ram_per_token;                     /* of each state, with KV offload */
    uint32_t resident_tokens;                   /* then it has VRAM pages for at most these */
    uint64_t checkpoint_bytes, page_bytes;      /* as in mr_saved_format */
    uint32_t page_tokens;                       /* a state reserves tokens in multiples of this */
    uint64_t prefill_workspace; /* of the pool, for a prefill pass of `max_rows` rows: activations, */
    uint64_t stream_buffers;    /* and, unless all experts stay in VRAM, the ring for the misses */
    uint64_t ram_work;
} mr_experts_needs;

/* Of `plan` it reads `threads`, `prefill`, `max_context`, `kv` and `kv_resident`. */
mr_experts_needs mr_experts_measure(const mr_weights *weights, const moraine_plan *plan);

/* What outlasts an expert cache that is suspended. Either part may be missing. */
typedef struct mr_experts_retained {
    mr_store *store;           /* suspended */
    mr_expert_profile profile; /* owns its `probabilities` */
} mr_experts_retained;

typedef struct mr_experts_config {
    const mr_weights *weights;
    mr_device *device; /* it and the pool outlive the experts */
    mr_thread_pool *pool;
    mr_cpu_level level;
    uint32_t max_rows, max_context;
    moraine_kv kv;
    uint32_t kv_resident;
    uint64_t vram_limit; /* the pool shrinks if the driver takes more than was planned */
    uint64_t vram_pool;
    uint64_t vram_experts_only;       /* of the pool, what only experts use */
    uint32_t max_cached;              /* experts in VRAM */
    uint64_t ram_experts;             /* experts that it does not hold are read from the files */
    uint64_t ram_unpinned;            /* of that, what is beyond an integrated GPU's limit */
    float pcie_fraction;              /* the GPU's share of the misses; negative to follow the timings */
    const char *profile;              /* the path of the expert profile, or NULL */
    uint64_t fingerprint;             /* of the model */
    const moraine_options *callbacks; /* `progress` and `notice`, used only while loading */
    mr_ram_guard *guard;              /* likewise, or NULL */
    mr_experts_retained *retained;    /* of the same layers and device, or NULL. Its store is taken */
} mr_experts_config;

/* The stage of `progress` in which `ram_experts` are taken. */
#define MR_STAGE_EXPERTS_TO_RAM "reading experts"

/* Loads the dense weights and the experts. */
moraine_status mr_experts_new(const mr_experts_config *config, mr_experts **experts, moraine_error *error);
/* Frees the back end too; its states must be gone. */
void mr_experts_free(mr_experts *experts);
/* The same, but it keeps the experts in RAM and what the policies have learnt. */
void mr_experts_suspend(mr_experts *experts, mr_experts_retained *retained);
/* Leaves it empty. The store's device must be bound. */
void mr_experts_retained_free(mr_experts_retained *retained);
mr_backend *mr_experts_backend(mr_experts *experts);
/* As moraine_engine_tiers. */
void mr_experts_tiers(const mr_experts *experts, uint8_t *tiers);
/* Fills what concerns experts and VRAM. */
void mr_experts_stats(mr_experts *experts, moraine_stats *stats);
/* As moraine_engine_settle. */
moraine_status mr_experts_settle(mr_experts *experts, moraine_error *error);
/* Between passes. Each frees whole slabs or regions, until it has freed `bytes` or has none left. With
 * negative `bytes` it allocates at most that much again. Returns by how much it has shrunk. */
int64_t mr_experts_yield_vram(mr_experts *experts, int64_t bytes);
int64_t mr_experts_yield_ram(mr_experts *experts, int64_t bytes);
/* Writes the profile, if the configuration named one. */
moraine_status mr_experts_save(mr_experts *experts, moraine_error *error);

#endif
