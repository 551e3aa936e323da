/* The GPU back end with its experts, on whichever GPU is installed, for one runner at a time. */
#ifndef MR_TESTS_SUPPORT_RUNNER_GPU_H
#define MR_TESTS_SUPPORT_RUNNER_GPU_H

#include "experts/experts.h"
#include "support/suite.h"

typedef struct runner_gpu {
    float cached;        /* the share of the experts that VRAM may hold */
    float spare;         /* the share that it holds outside the pool */
    float in_ram;        /* the share that has a host copy in RAM */
    float pcie_fraction; /* as in mr_experts_config */
    bool tight;          /* the pool is so small that sequences and prefill evict experts */
    moraine_kv kv;
    uint32_t kv_resident;
    /* NULL is runner_gpu_open_device. */
    moraine_status (*open_device)(mr_device **device, moraine_error *error);

    mr_device *device;
    mr_thread_pool *pool;
    mr_experts *experts;
    mr_experts_needs needs;
    moraine_stats stats; /* of the last back end that was closed */
} runner_gpu;

/* The GPU that the program would choose. */
moraine_status runner_gpu_open_device(mr_device **device, moraine_error *error);
/* `gpu` must outlive the target. */
suite_target runner_gpu_target(runner_gpu *gpu);
/* The VRAM that the open back end's needs allow for a sequence. */
uint64_t runner_gpu_sequence_bytes(const runner_gpu *gpu, uint32_t tokens);

/* Checks of what only a GPU has. They take a model as suite.h's do. */

/* `gpu` gives the same bits of logits and drafts as a back end with all experts and the whole KV cache in
 * VRAM: through prefills of `tokens` tokens in all, passes with speculative rows, and a return to an earlier
 * checkpoint. Every miss must cross PCIe. */
void runner_gpu_check_placement(runner_gpu gpu, suite_model model, uint32_t tokens);
/* Sequences that compaction of the VRAM pool moves go on with the same bits, and hold no more VRAM than they
 * need. */
void runner_gpu_check_moves(runner_gpu gpu, suite_model model);
/* The MTP layer attends to the first token of its window, and none before. */
void runner_gpu_check_window(runner_gpu gpu, suite_model model);
/* The indexer's top-k kernel against a sort, up to the longest context and with ties. */
void runner_gpu_check_selection(void);

#endif
