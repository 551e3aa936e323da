/* A random model on the GPU back end, without the expert cache. Its experts have fixed locations, so that
 * every run launches the same kernels: the last of a layer is the CPU's, the one before it is read across
 * PCIe, and the others are in VRAM. */
#ifndef MR_SELFTEST_GPU_FIXTURE_H
#define MR_SELFTEST_GPU_FIXTURE_H

#include "backend/cpu/cpu.h"
#include "backend/gpu/gpu.h"

/* The caller sets the first four, and zeros the rest. */
typedef struct mr_gpu_fixture {
    const mr_weights *weights;
    mr_device *device;
    mr_thread_pool *pool;
    uint64_t spare_vram; /* in the pool, beyond what passes need */

    mr_gpu *gpu;
    mr_cpu_experts *cpu;
    mr_address vram, mapped; /* each has all experts, without gaps */
    void *pinned;
    uint32_t rows; /* of the latest prefill */
} mr_gpu_fixture;

/* Close the fixture after a failure too. */
moraine_status mr_gpu_fixture_open(mr_gpu_fixture *fixture, const mr_gpu_limits *limits,
                                   moraine_error *error);
void mr_gpu_fixture_close(mr_gpu_fixture *fixture);
/* Comes before any pass. Without `use_cpu`, decode passes find the CPU's expert in VRAM. */
void mr_gpu_fixture_place_experts(mr_gpu_fixture *fixture, bool use_cpu);

#endif
