/* The GPU back end, as the folder that places the routed experts sees it.
 *
 * The back end owns one pool of VRAM. It lends the top of it to sequences and prompts, and leaves the rest
 * to its handler, which keeps experts there and sees to those that are missing. */
#ifndef MR_BACKEND_GPU_GPU_H
#define MR_BACKEND_GPU_GPU_H

#include "backend/backend.h"
#include "backend/gpu/kernels/args.h"
#include "base/thread_pool.h"
#include "device/device.h"

typedef struct mr_gpu mr_gpu;

/* What the driver may still take once the pool exists: graphs, and the pool's own page tables. */
#define MR_DRIVER_GROWTH (64 * MR_MIB)

enum { MR_GPU_CPU_PICKS = 2048 }; /* the most that the CPU can take of a layer */

static inline uint32_t mr_max_cpu_picks(const mr_dims *dims, uint32_t max_rows) {
    return MR_MIN(MR_MAX(max_rows, MR_DECODE_ROWS) * dims->experts_used, MR_GPU_CPU_PICKS);
}

/* The model's layers, and then the draft layer. */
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
    /* Between passes: from now on only the pool below `floor` may hold experts. */
    void (*set_pool_limit)(void *context, uint64_t floor);

    /* Fills `on_gpu` of mr_k_pass_params, for as many misses as `rows` can have. Returns whether `compute`
     * may be slow, as when it reads from a disk. */
    bool (*begin_decode)(void *context, bool draft, uint32_t rows, uint8_t *on_gpu);
    /* Computes out[i] for each of mr_k_mailbox's choices, while the GPU works on the other experts. */
    void (*compute_on_cpu)(void *context, uint32_t layer, const uint32_t *choices, uint32_t picks,
                           mr_cpu_rows rows);
    /* After the last layer, while the logits are made. `picks` is [layers][rows][experts_used]. A draft pass
     * has filled in only the draft layer's record and picks, and a main pass only the others. */
    moraine_status (*end_decode)(void *context, uint32_t rows, const mr_k_layer_stats *records,
                                 const uint16_t *picks, moraine_error *error);

    moraine_status (*begin_prefill)(void *context, uint32_t rows, moraine_error *error);
    /* Has each expert run on its `counts` rows, through the four calls at the end of this file. */
    moraine_status (*prefill_layer)(void *context, uint32_t layer, const uint32_t *counts,
                                    moraine_error *error);
    /* Follows every begin_prompt that succeeded, once the GPU is idle. */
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
    mr_thread_pool *threads; /* of the dense weights; they also copy saved states */
    mr_gpu_limits limits;
    mr_gpu_handler handler;
    const moraine_options *callbacks;
} mr_gpu_config;

/* Loads the dense weights. Every expert starts as MR_K_CPU_ONLY. */
moraine_status mr_gpu_new(const mr_gpu_config *config, mr_gpu **result, moraine_error *error);
/* Comes last, once the driver has taken all else: a pool of `bytes`, or what `vram_limit` leaves of them. */
moraine_status mr_gpu_create_pool(mr_gpu *gpu, uint64_t bytes, uint64_t vram_limit, moraine_error *error);
mr_backend *mr_gpu_backend(mr_gpu *gpu);
/* The stream that passes run on. */
mr_stream *mr_gpu_stream(const mr_gpu *gpu);
/* Grows whenever the driver may have taken more VRAM. */
uint32_t mr_gpu_graph_count(const mr_gpu *gpu);
/* When profiling, books the time since the last kernel under `name`, a string constant. */
void mr_gpu_mark(mr_gpu *gpu, const char *name);

/* Between two sections' passes: the streams that `from` ended with become those that `to` starts from. */
void mr_gpu_copy_streams(mr_backend *to, const mr_backend *from, uint32_t rows);
/* Undoes a `state_reserve`. */
void mr_gpu_state_shrink(mr_backend *backend, mr_state *state, uint32_t capacity);

mr_address mr_gpu_pool(const mr_gpu *gpu, uint64_t *bytes);
/* What sequences hold of it. */
uint64_t mr_gpu_sequence_bytes(const mr_gpu *gpu);
/* The RAM that holds K/V, or waits for the next sequence's. */
uint64_t mr_gpu_host_kv_bytes(const mr_gpu *gpu);
/* For the length of a pass. Both call the handler's `lend`, and the latest loan goes back first. */
moraine_status mr_gpu_pool_alloc(mr_gpu *gpu, uint64_t bytes, const char *what, mr_address *address,
                                 moraine_error *error);
void mr_gpu_pool_free(mr_gpu *gpu);

/* Where decode passes find an expert, from the next one on: an address plus MR_K_IN_VRAM or MR_K_IN_RAM, or
 * MR_K_CPU_ONLY. */
void mr_gpu_set_expert(mr_gpu *gpu, uint32_t expert, uint64_t entry);

/* An expert in the pool, and the slots of its picks. */
typedef struct mr_gpu_expert {
    mr_address address;
    uint32_t first_slot, slots;
} mr_gpu_expert;

/* First: gives each expert's picks the slots from first_slots[expert] on. The first `cpu_picks` are the
 * CPU's. */
void mr_gpu_place_picks(mr_gpu *gpu, const uint32_t *first_slots, uint32_t cpu_picks);
void mr_gpu_run_experts(mr_gpu *gpu, const mr_gpu_expert *experts, uint32_t count);
/* Waits for the CPU's inputs, one row for each of its picks. */
mr_cpu_rows mr_gpu_wait_cpu_inputs(mr_gpu *gpu);
/* Once their outputs are written. */
void mr_gpu_upload_cpu_outputs(mr_gpu *gpu);

#endif
