/* The GPU back end, as the expert cache (experts/) sees it.
 *
 * The back end keeps the dense weights in VRAM, and owns the VRAM pool (pool.h). It does not place the routed
 * experts: a handler does, which caches them in the unused part of the pool and deals with the cache
 * misses. */
#ifndef MR_BACKEND_GPU_GPU_H
#define MR_BACKEND_GPU_GPU_H

#include "backend/backend.h"
#include "backend/gpu/kernels/args.h"
#include "base/thread_pool.h"
#include "device/device.h"

typedef struct mr_gpu mr_gpu;

/* What the driver may still take once the pool exists: graphs, and the pool's own page tables. */
#define MR_DRIVER_GROWTH (64 * MR_MIB)

enum { MR_GPU_CPU_PICKS = 2048 }; /* the most picks of a layer that the CPU can take */

static inline uint32_t mr_max_cpu_picks(const mr_dims *dims, uint32_t max_rows) {
    return MR_MIN(MR_MAX(max_rows, MR_DECODE_ROWS) * dims->experts_used, MR_GPU_CPU_PICKS);
}

/* The model's layers, and then the MTP layer. */
static inline uint32_t mr_gpu_layers(const mr_dims *dims) {
    return dims->layers + dims->mtp_layers;
}

/* Rows of activations that the CPU works on, `stride` floats apart. */
typedef struct mr_cpu_rows {
    const float *in;
    float *out;
    size_t stride;
} mr_cpu_rows;

typedef struct mr_gpu_handler {
    void *context;
    /* From now on, experts may use only the first `limit` bytes of the pool. */
    void (*set_pool_limit)(void *context, uint64_t limit);

    /* Fills `on_gpu` of mr_k_pass_params, for as many misses as `rows` can have. Returns whether
     * `compute_on_cpu` may be slow, as when it reads from a disk: the pass then runs in eager mode. */
    bool (*begin_decode)(void *context, bool draft, uint32_t rows, uint8_t *on_gpu);
    /* Computes out[i] for each of mr_k_mailbox's choices, while the GPU works on the other experts. */
    void (*compute_on_cpu)(void *context, uint32_t layer, const uint32_t *choices, uint32_t picks,
                           mr_cpu_rows rows);
    /* After the last layer, while the GPU computes the logits. `stats` is [layers], and `picks` is
     * [layers][rows][experts_used]. A draft pass fills in only the MTP layer's, and a main pass only the
     * others. */
    moraine_status (*end_decode)(void *context, uint32_t rows, const mr_k_layer_stats *stats,
                                 const uint16_t *picks, moraine_error *error);

    moraine_status (*begin_prefill)(void *context, uint32_t rows, moraine_error *error);
    /* Runs each expert e on its counts[e] rows, through the four calls at the end of this file. */
    moraine_status (*prefill_layer)(void *context, uint32_t layer, const uint32_t *counts,
                                    moraine_error *error);
    /* Follows every begin_prefill that succeeded, once the GPU is idle. */
    void (*end_prefill)(void *context);
} mr_gpu_handler;

typedef struct mr_gpu_limits {
    uint32_t max_rows, max_context;
    moraine_kv kv;
    uint32_t kv_resident; /* as in moraine_plan */
} mr_gpu_limits;

/* Sizes are bytes; see mr_experts_needs. */
typedef struct mr_gpu_needs {
    uint64_t vram_dense, vram_work, sequence_base, sequence_per_token, ram_per_token, prefill_workspace,
        ram_work;
    uint32_t resident_tokens;
    mr_saved_format saved;
} mr_gpu_needs;

mr_gpu_needs mr_gpu_measure(const mr_weights *weights, const mr_gpu_limits *limits);

typedef struct mr_gpu_config {
    const mr_weights *weights;
    mr_device *device;
    mr_thread_pool *threads; /* read the dense weights, and fill the staging buffers */
    mr_gpu_limits limits;
    mr_gpu_handler handler;
    const moraine_options *callbacks;
} mr_gpu_config;

/* Loads the dense weights. Every expert starts as MR_K_CPU_ONLY. */
moraine_status mr_gpu_new(const mr_gpu_config *config, mr_gpu **result, moraine_error *error);
/* Allocates the VRAM pool: `bytes`, or what `vram_limit` leaves of them. Call it last, once the driver has
 * taken all else. */
moraine_status mr_gpu_create_pool(mr_gpu *gpu, uint64_t bytes, uint64_t vram_limit, moraine_error *error);
mr_backend *mr_gpu_backend(mr_gpu *gpu);
/* The stream that passes run on. */
mr_stream *mr_gpu_stream(const mr_gpu *gpu);
/* Grows whenever the driver may have taken more VRAM. */
uint32_t mr_gpu_graph_count(const mr_gpu *gpu);
/* The bytes of VRAM that the current decode or draft pass reads, other than routed experts. */
uint64_t mr_gpu_pass_bytes(const mr_gpu *gpu);
/* In a profiled pass, charges the time since the last kernel to `label`, a string constant. */
void mr_gpu_mark(mr_gpu *gpu, const char *label);

/* Between two pipeline stages: the residual streams that `from` ended with become the input of `to`. */
void mr_gpu_copy_streams(mr_backend *to, const mr_backend *from, uint32_t rows);
/* Undoes a `state_reserve`. */
void mr_gpu_state_shrink(mr_backend *backend, mr_state *state, uint32_t capacity);

mr_address mr_gpu_pool(const mr_gpu *gpu, uint64_t *bytes);
/* The bytes of the pool that sequences' states and KV pages take. */
uint64_t mr_gpu_sequence_bytes(const mr_gpu *gpu);
/* The pinned RAM of offloaded KV pages, free ones included. */
uint64_t mr_gpu_host_kv_bytes(const mr_gpu *gpu);
/* A workspace for the length of a pass. It evicts the experts in its way, and the latest is freed first. */
moraine_status mr_gpu_pool_alloc(mr_gpu *gpu, uint64_t bytes, const char *what, mr_address *address,
                                 moraine_error *error);
void mr_gpu_pool_free(mr_gpu *gpu);

/* Sets the entry of the expert table, from the next decode pass on: an address plus MR_K_IN_VRAM or
 * MR_K_IN_RAM, or MR_K_CPU_ONLY. */
void mr_gpu_set_expert(mr_gpu *gpu, uint32_t expert, uint64_t entry);

/* Whether the next call works in `layer`. */
bool mr_gpu_can_keep(const mr_gpu *gpu, uint32_t layer);
/* From the next decode pass on, the first of the layer's experts that crosses PCIe is also written to `slot`,
 * or with 0, nowhere. mr_k_layer_stats names it. */
void mr_gpu_keep_at(mr_gpu *gpu, uint32_t layer, mr_address slot);

/* For prefill: an expert that the GPU can read, and its run of the layer's picks once those are sorted by
 * expert. */
typedef struct mr_gpu_expert {
    mr_address address;
    uint32_t first_slot, slots;
    uint32_t index; /* in its layer */
} mr_gpu_expert;

/* First: sorts the picks, so that expert e's have the slots from first_slots[e] on. The first `cpu_picks`
 * slots are the CPU's. */
void mr_gpu_place_picks(mr_gpu *gpu, const uint32_t *first_slots, uint32_t cpu_picks);
void mr_gpu_run_experts(mr_gpu *gpu, const mr_gpu_expert *experts, uint32_t count);
/* Waits for the CPU's inputs, one row for each of its picks. */
mr_cpu_rows mr_gpu_wait_cpu_inputs(mr_gpu *gpu);
/* Once their outputs are written. */
void mr_gpu_upload_cpu_outputs(mr_gpu *gpu);

#endif
