/* What Linux's amdgpu driver says about a GPU. Containers may hide some of it, and WSL has none. */
#ifndef MR_DEVICE_DRIVER_AMDGPU_H
#define MR_DEVICE_DRIVER_AMDGPU_H

#include "device/device.h"

/* Zeros and empty text stand for what it does not say. */
typedef struct mr_amdgpu_reading {
    char target[16]; /* the chip's own, which HSA_OVERRIDE_GFX_VERSION does not change */
    /* VRAM. An integrated GPU's is the RAM that the firmware keeps from the system for it. */
    uint64_t total, free, own;
    uint64_t shared_limit, shared_used; /* of the system's RAM: GTT, within ttm.pages_limit */
    bool drives_display;
    mr_registration registration;
    bool has_swap; /* the system */
} mr_amdgpu_reading;

/* Fails, with the remedy, unless this process may compute on AMD GPUs. */
moraine_status mr_amdgpu_check_access(moraine_error *error);
/* `bus_id` is the GPU's PCI address, such as 0000:03:00.0. */
void mr_amdgpu_read(const char *bus_id, mr_amdgpu_reading *reading);

/* Makes later calls look for /dev, /proc and /sys in `folder`, which must outlive them. */
void mr_amdgpu_set_root(const char *folder);

#endif
