/* Measuring and releasing what an unloaded engine keeps of its GPUs. */
#include "engine/retained_gpus.h"

static uint64_t ram_of(const mr_retained_stage *stage) {
    return stage->experts.store ? mr_store_bytes(stage->experts.store) : 0;
}

uint64_t mr_retained_gpus_ram(const mr_retained_gpus *gpus) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < gpus->count; i++)
        bytes += ram_of(&gpus->stages[i]);
    return bytes;
}

uint64_t mr_retained_gpus_vram(const mr_retained_gpus *gpus) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < gpus->count; i++) {
        mr_device *device = gpus->stages[i].device;
        uint32_t first = 0;
        while (gpus->stages[first].device != device)
            first++;
        if (device && first == i) {
            mr_device_bind(device);
            bytes += mr_device_vram_used(device);
        }
    }
    return bytes;
}

void mr_retained_gpus_tiers(const mr_retained_gpus *gpus, uint32_t per_layer, uint8_t *tiers) {
    for (const mr_retained_stage *stage = gpus->stages; stage < gpus->stages + gpus->count; stage++)
        for (uint32_t expert = 0; stage->experts.store && expert < stage->layers * per_layer; expert++)
            if (mr_store_host_copy(stage->experts.store, expert)->ram)
                tiers[stage->first_layer * per_layer + expert] = MORAINE_TIER_RAM;
}

static void close_if_unneeded(mr_retained_gpus *gpus, mr_device *device) {
    mr_retained_stage *const end = gpus->stages + gpus->count;
    mr_device_bind(device);
    for (const mr_retained_stage *stage = gpus->stages; stage < end; stage++)
        if (stage->device == device && ram_of(stage) && mr_device_check(device, NULL) == MORAINE_OK)
            return;
    for (mr_retained_stage *stage = gpus->stages; stage < end; stage++) {
        if (stage->device != device)
            continue;
        mr_store_free(stage->experts.store);
        stage->experts.store = NULL;
        stage->device = NULL;
    }
    mr_device_close(device);
}

void mr_retained_gpus_shrink(mr_retained_gpus *gpus, uint64_t bytes) {
    uint64_t freed = 0;
    for (uint32_t i = gpus->count; i-- > 0;) {
        mr_retained_stage *stage = &gpus->stages[i];
        if (!stage->device)
            continue;
        mr_device_bind(stage->device);
        while (freed < bytes && ram_of(stage))
            freed += mr_store_drop_region(stage->experts.store);
        close_if_unneeded(gpus, stage->device);
    }
}

void mr_retained_gpus_free(mr_retained_gpus *gpus) {
    mr_retained_gpus_shrink(gpus, UINT64_MAX);
    for (uint32_t i = 0; i < gpus->count; i++)
        mr_experts_retained_free(&gpus->stages[i].experts);
    *gpus = (mr_retained_gpus){0};
}
