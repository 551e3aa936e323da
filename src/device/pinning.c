/* Choosing how a block of RAM is pinned, and pinning it. */
#include "device/pinning.h"

#include "base/numbers.h"
#include "base/os_pages.h"
#include "base/quota.h"
#include "device/driver_amdgpu.h"

#include <stdatomic.h>

/* Of all the process's GPUs, since they share one limit. */
static atomic_uint_fast64_t driver_bytes;

/* Mailboxes, staging buffers, KV in RAM and the desktop need the driver's memory too. The plan has counted
 * those for an integrated GPU, and for a discrete one a quarter is left to them. */
static bool driver_has_room(const mr_device_info *info, const mr_amdgpu_reading *reading, uint64_t bytes) {
    const uint64_t limit = reading->shared_limit ? reading->shared_limit
                           : info->integrated    ? info->shared_limit
                                                 : mr_quota_find().ram_total / 2;
    const uint64_t spare = info->integrated ? 256 * MR_MIB : limit / 4;
    return MR_MAX(reading->shared_used, driver_bytes) + bytes + spare <= limit;
}

/* `block` holds pages of the process's own, which this may exchange for the driver's. */
static mr_pinning avoid_paging(mr_device *device, mr_host_block *block) {
    const mr_device_info *info = mr_device_describe(device);
    mr_amdgpu_reading reading;
    mr_amdgpu_read(info->bus_id, &reading);
    if (!info->integrated) {
        block->locked = mr_pages_lock(block->data, block->bytes);
        if (block->locked || !reading.has_swap)
            return MR_PINNING_REGISTER;
    }
    void *own = NULL;
    if (!driver_has_room(info, &reading, block->bytes) ||
        !mr_device_alloc_pinned(device, block->bytes, &own, &block->address))
        return MR_PINNING_NONE;
    driver_bytes += block->bytes;
    mr_pages_free(block->data, block->bytes);
    block->data = own;
    return MR_PINNING_DRIVER;
}

bool mr_host_block_alloc(mr_device *device, uint64_t bytes, bool to_pin, mr_host_block *block) {
    *block = (mr_host_block){.data = mr_pages_map(bytes), .bytes = bytes, .pinning = MR_PINNING_NONE};
    if (!block->data)
        return false;
    if (to_pin)
        block->pinning = mr_device_describe(device)->registration == MR_REGISTRATION_USERPTR
                             ? avoid_paging(device, block)
                             : MR_PINNING_REGISTER;
    return true;
}

void mr_host_block_prepare(const mr_host_block *block) {
    if (block->pinning != MR_PINNING_DRIVER)
        mr_pages_ask_huge(block->data, block->bytes);
}

static moraine_status register_block(mr_device *device, mr_host_block *block, moraine_error *error) {
    MR_TRY(mr_device_pin(device, block->data, block->bytes, &block->address, error));
    if (mr_device_describe(device)->registration == MR_REGISTRATION_USERPTR)
        mr_pages_keep_size(block->data, block->bytes);
    return MORAINE_OK;
}

static void unregister_block(mr_device *device, mr_host_block *block) {
    if (block->pinning != MR_PINNING_REGISTER || !block->address)
        return;
    mr_device_unpin(device, block->data);
    block->address = 0;
}

static moraine_status explain_no_pinning(const mr_device *device, moraine_error *error) {
    return mr_fail(error, MORAINE_ERROR_MEMORY, "%s",
                   mr_device_describe(device)->integrated
                       ? "the GPU may use no more of the RAM; on Linux, raise ttm.pages_limit "
                         "(amdttm.pages_limit with AMD's DKMS driver)"
                       : "the process may lock no more RAM, and swapping out what the GPU reads would stall "
                         "it; raise `ulimit -l`, which is memlock in /etc/security/limits.conf");
}

moraine_status mr_host_block_pin(mr_device *device, mr_host_block *block, moraine_error *error) {
    if (block->address)
        return MORAINE_OK;
    const moraine_status status = block->pinning == MR_PINNING_REGISTER ? register_block(device, block, error)
                                                                        : explain_no_pinning(device, error);
    if (status != MORAINE_OK)
        mr_host_block_unpin(device, block);
    return status;
}

void mr_host_block_unpin(mr_device *device, mr_host_block *block) {
    unregister_block(device, block);
    if (mr_pages_get_trimmed && !block->address && !block->locked)
        block->locked = mr_pages_lock(block->data, block->bytes);
}

void mr_host_block_free(mr_device *device, mr_host_block *block) {
    unregister_block(device, block);
    if (block->locked)
        mr_pages_unlock(block->data, block->bytes);
    if (block->pinning == MR_PINNING_DRIVER) {
        mr_device_free_pinned(device, block->data);
        driver_bytes -= block->bytes;
    } else {
        mr_pages_free(block->data, block->bytes);
    }
    *block = (mr_host_block){0};
}
