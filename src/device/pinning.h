/* Large blocks of RAM that the GPU reads: how each is allocated and pinned, so that doing so is safe with the
 * GPU's driver.
 *
 * AMD's Linux driver does not pin what is registered (userptr). Whenever the kernel swaps out or moves one of
 * the pages, it suspends all of the process's queues, and on an integrated gfx11 that can reset the GPU. So:
 *
 *   NVIDIA, and AMD under WSL   The block is registered with the driver.
 *   AMD on Windows              The same, and its aliases are reserved (driver_hip_aliases.c).
 *   Discrete AMD on Linux       It is registered if it can be locked, or if there is no swap. Otherwise it is
 *                               the driver's own memory (GTT), up to three quarters of ttm.pages_limit. The
 *                               rest is not pinned.
 *   Integrated AMD on Linux     It is the driver's own memory. Nothing is registered.
 *
 * Compaction can still move a locked page and pause the GPU briefly, unless vm.compact_unevictable_allowed is
 * 0. linux/libraries.c keeps the runtime from registering pageable memory by itself. These rules follow AMD's
 * source and the reports of Strata's users. They are tested against a mock runtime, and have not run on a
 * GPU. */
#ifndef MR_DEVICE_PINNING_H
#define MR_DEVICE_PINNING_H

#include "device/device.h"

typedef enum mr_pinning {
    MR_PINNING_NONE,     /* the process's own pages, which only the CPU may read */
    MR_PINNING_REGISTER, /* the same, to be registered with the driver once they are filled */
    MR_PINNING_DRIVER,   /* the driver's memory, which is pinned from the start */
} mr_pinning;

typedef struct mr_host_block {
    uint8_t *data;
    uint64_t bytes;
    mr_address address; /* where kernels find `data`; 0 while it is not pinned */
    mr_pinning pinning;
    bool locked;
} mr_host_block;

/* `bytes` is a multiple of 2 MiB. Without `to_pin`, or where there is no safe way, `pinning` is
 * MR_PINNING_NONE. Fails only if there is no RAM. */
bool mr_host_block_alloc(mr_device *device, uint64_t bytes, bool to_pin, mr_host_block *block);
/* Comes just before the first write, as mr_pages_ask_huge does. */
void mr_host_block_prepare(const mr_host_block *block);
/* After a failure, the block and the device are usable as after mr_host_block_unpin. */
moraine_status mr_host_block_pin(mr_device *device, mr_host_block *block, moraine_error *error);
/* Gives the block up for the GPU, and keeps it in RAM for the CPU. The driver's own memory stays pinned. */
void mr_host_block_unpin(mr_device *device, mr_host_block *block);
/* Also takes a block that is all zeros, and leaves it so. */
void mr_host_block_free(mr_device *device, mr_host_block *block);

#endif
