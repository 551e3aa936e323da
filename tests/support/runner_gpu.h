/* The GPU back end with its experts, on whichever GPU is installed, for one runner at a time. */
#ifndef MR_TESTS_SUPPORT_RUNNER_GPU_H
#define MR_TESTS_SUPPORT_RUNNER_GPU_H

#include "experts/experts.h"
#include "support/suite.h"

typedef struct runner_gpu {
    float cached;        /* the share of the experts that VRAM may hold */
    float spare;         /* the share that it holds outside the pool */
    float in_ram;        /* the share that has a home in RAM */
    float pcie_fraction; /* as in mr_experts_config */
    bool tight;          /* the pool is so small that sequences and prompts evict experts */
    moraine_kv kv;
    uint32_t kv_resident;
    moraine_status (*open_device)(mr_device **device,
                                  moraine_error *error); /* NULL is runner_gpu_open_device */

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
/* The VRAM that the open back end's needs promise for a sequence. */
uint64_t runner_gpu_sequence_bytes(const runner_gpu *gpu, uint32_t tokens);

/* Checks of what only a GPU has. They take a model as suite.h's do. */

/* Logits and drafts have the same bits as `gpu` gives with all experts and all K/V in VRAM: through prompts
 * of `tokens` tokens in all, passes with tentative rows, and a return to an earlier checkpoint. Every miss
 * must cross PCIe. */
void runner_gpu_check_placement(runner_gpu gpu, suite_model model, uint32_t tokens);
/* Sequences that are moved to fill the place of another go on with the same bits, and hold no more VRAM than
 * they need. */
void runner_gpu_check_moves(runner_gpu gpu, suite_model model);
/* The draft layer reads the first token of its window, and none before. */
void runner_gpu_check_window(runner_gpu gpu, suite_model model);
/* The kernel that selects blocks against a sort, up to the longest context and with ties. */
void runner_gpu_check_selection(void);

#endif
