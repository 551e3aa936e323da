/* A simulated GPU: the kernels' own source, compiled for the host, behind the same driver table as a real
 * one.
 *
 * It checks logic, not speed or memory ordering. Where hardware would forgive a mistake by luck, it does not:
 * - fresh VRAM and shared memory hold NaNs, and each allocation is a heap block of exactly its size;
 * - lanes, warps and blocks run forwards and backwards in turn, so that a missing barrier shows;
 * - copy_async fills its destination with garbage at once, and with the data only at the matching wait;
 * - lanes that do not reach a warp-wide call or a barrier together fail the device, naming the kernel;
 * - launches must match their MR_KERNEL, copies must stay in one allocation, and threads must be bound.
 * Blocks run one after another, so none may wait for another. Device addresses are host pointers. */
#ifndef MR_TESTS_SIM_SIM_H
#define MR_TESTS_SIM_SIM_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct mr_sim_config {
    uint64_t vram;            /* 0 is 4 GiB */
    uint64_t vram_context;    /* what opening the device takes of it */
    uint32_t shared_bytes;    /* 0 is 99 KiB; sm_75 and gfx11 have 64 KiB */
    uint32_t multiprocessors; /* 0 is 2 */
    bool gfx11_tiles;         /* tiles have AMD's lane layout instead of NVIDIA's */
    bool gfx12_tiles;         /* or AMD's later one */
    bool drives_display;
    uint64_t launch_flops; /* see mr_device_info */
    bool refuse_pins;      /* mr_device_pin fails */
    /* An integrated GPU. With a `carve_out` smaller than `vram`, its VRAM is the system's RAM. */
    bool integrated;
    uint64_t carve_out;
    uint64_t shared_limit; /* on pinned RAM, and on VRAM that is the system's RAM; 0 is none */
    bool unsupported;      /* the build has no kernels for it */
} mr_sim_config;

/* Makes GPU 0 a fresh simulated one, the only GPU there is. No device may be open. */
void mr_sim_install(const mr_sim_config *config);
/* Adds the next GPU. Each has its own memory, streams and events, and refuses those of the others. */
void mr_sim_add(const mr_sim_config *config);
/* The calls that inject failures, set others' VRAM and count concern this GPU from now on; at first, GPU 0.
 */
void mr_sim_select(uint32_t index);
/* Goes back to the machine's own driver. */
void mr_sim_remove(void);

/* The nth allocation from now, of VRAM or pinned RAM, runs out of memory. The next is 1, and 0 is none. */
void mr_sim_fail_allocation(uint64_t nth);
/* The nth kernel to run from now faults, which fails the device until it is closed. */
void mr_sim_fail_launch(uint64_t nth);

/* From now on, matrix instructions leave their results in another lane layout than the kernels expect. */
void mr_sim_misplace_tiles(bool misplace);
/* Of all kernels in the program, in no order. NULL after the last. */
const char *mr_sim_kernel_name(uint32_t number);

/* Other programs hold `bytes` of VRAM from now on, even if that overfills the GPU, as Windows lets them. */
void mr_sim_set_others_vram(uint64_t bytes);

/* Since mr_sim_install. */
typedef struct mr_sim_counts {
    uint64_t launches;    /* kernels launched one by one, not captured */
    uint64_t replays;     /* graphs launched */
    uint64_t kernels_run; /* either way */
    uint64_t allocations; /* of VRAM and pinned RAM, failed ones too */
    uint64_t uploaded_bytes;
    uint64_t vram_peak;    /* context included */
    uint64_t vram_bytes;   /* allocated now */
    uint64_t pinned_bytes; /* allocated or pinned now */
    uint64_t others_bytes; /* as mr_sim_set_others_vram said */
} mr_sim_counts;

mr_sim_counts mr_sim_count(void);

#ifdef __cplusplus
}
#endif

#endif
