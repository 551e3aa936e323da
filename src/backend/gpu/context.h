/* The structure of the GPU back end, for the files that run its operations. Those that manage a resource
 * (launch.c, staging.c, pool.c and kv_pages.c) see only their own group of fields. */
#ifndef MR_BACKEND_GPU_CONTEXT_H
#define MR_BACKEND_GPU_CONTEXT_H

#include "backend/gpu/kv_pages.h"
#include "backend/gpu/launch.h"
#include "backend/gpu/layout.h"
#include "backend/gpu/pool.h"
#include "backend/gpu/staging.h"

/* A decode pass, captured as a CUDA or HIP graph. */
typedef struct mr_pass_graph {
    mr_graph *start; /* if the n-gram rows come late: the kernels that run before them */
    mr_graph *graph;
    mr_marks *marks; /* if it is profiled */
} mr_pass_graph;

/* The kind of a graph is a sum of these. */
enum {
    MR_WITH_LOGITS = 1,
    MR_WITH_TOP_LOGITS = 2,
    MR_WITH_PROFILE = 4,
    MR_DRAFT_GRAPH = 8,
    MR_WITH_LATE_ROWS = 16,
    MR_GRAPH_KINDS = 32,
};

typedef struct mr_graph_cache {
    mr_pass_graph by_shape[MR_DECODE_ROWS][MR_GRAPH_KINDS]; /* [rows - 1][kind]; captured at the first use */
    uint32_t count;
    uint32_t eager_passes_left; /* before graphs are used again, after one timed out waiting for the CPU */
} mr_graph_cache;

typedef enum mr_pass_mode {
    MR_PASS_PREFILL, /* more than MR_DECODE_ROWS rows */
    MR_PASS_EAGER,   /* decode, kernel by kernel, with the CPU's experts in between */
    MR_PASS_GRAPH,   /* decode, as one launch of a graph */
} mr_pass_mode;

/* The forward pass in progress. */
typedef struct mr_gpu_pass {
    const mr_batch *batch;
    mr_pass_mode mode;
    const mr_pass_buffers *buffers; /* of `prefill`, or of mr_gpu.decode */
    mr_input_layout inputs;         /* in VRAM */
    uint32_t moe_layer;             /* of the latest MoE */
    mr_event *routed;               /* recorded when the GPU has written what the host waits for in a MoE */
    moraine_error failure;
    mr_marks marks; /* of a profiled pass that is not a graph */

    /* Decode. */
    mr_pass_graph *graph;
    bool awaits_rows; /* its n-gram rows have yet to be taken from the batch */
    uint32_t seq_no;  /* see mailbox.c */
    bool reported;    /* the pass ends with a report to the host, as all do but those that tests cut short */

    /* Prefill. */
    mr_prefill_layout prefill;
    uint32_t cpu_picks; /* of `moe_layer` */
} mr_gpu_pass;

struct mr_gpu {
    mr_backend backend;
    const mr_dims *dims;
    mr_gpu_handler handler;
    uint32_t max_rows, max_context;
    uint32_t stride; /* the hidden size, padded */

    mr_device *device;
    const mr_device_info *info;
    mr_stream *stream; /* the compute stream */

    /* Memory outside the pool, and the layout of a state. */
    mr_dense dense;
    mr_dense_sizes sizes;
    mr_state_layout state;
    mr_address work; /* the allocation that `decode` divides */
    mr_decode_layout decode;
    uint8_t *host;           /* the pinned RAM that `host_layout` divides, */
    mr_address host_address; /* as kernels see it */
    mr_host_layout host_layout;
    bool expert_table_changed; /* since it was last copied to VRAM */

    mr_launcher kernels;
    mr_staging staging;
    mr_vram_pool pool;
    mr_kv_pages kv_pages;
    mr_graph_cache graphs;
    mr_gpu_pass pass;
};

/* Comes before each operation that needs the n-gram rows, or in decode may wait for the host: a slow disk
 * must not make that wait time out. */
void mr_gpu_take_late_rows(mr_gpu *gpu);

/* `offset` is one of mr_host_layout. */
static inline void *mr_host(const mr_gpu *gpu, uint64_t offset) {
    return gpu->host + offset;
}

/* Queues a copy from the pinned RAM at `offset`. Rounds `bytes` up to a multiple of 16. */
static inline void mr_gpu_fetch(mr_gpu *gpu, mr_address to, uint64_t offset, uint64_t bytes) {
    mr_launch_copy(&gpu->kernels, "host to device", to, gpu->host_address + offset, bytes);
}

#endif
