/* One numbering of all vendors' GPUs. A vendor's library is loaded only when the numbers get that far. */
#include "base/numbers.h"
#include "device/driver_vendor.h"

#include <stdio.h>
#include <string.h>

static const mr_vendor *(*const VENDORS[])(void) = {mr_vendor_nvidia, mr_vendor_amd};

enum { MIN_INTEGRATED_MULTIPROCESSORS = 4 }; /* multiprocessors; one that only drives a desktop has 1 or 2 */

static const mr_driver *selected_driver;

void mr_driver_select(const mr_driver *driver) {
    selected_driver = driver;
}

static void add_reason(moraine_error *reasons, const char *reason) {
    size_t used = strlen(reasons->message);
    snprintf(reasons->message + used, sizeof reasons->message - used, "%s%.500s", used ? "; " : "", reason);
}

/* 0 comes with a reason. */
static uint32_t count_gpus(const mr_vendor *vendor, moraine_error *reasons) {
    uint32_t gpus = 0;
    moraine_error reason;
    if (vendor->count(&gpus, &reason) == MORAINE_OK)
        return gpus;
    add_reason(reasons, reason.message);
    return 0;
}

moraine_status mr_driver_find(uint32_t index, const mr_driver **driver, uint32_t *own_index,
                              moraine_error *error) {
    *driver = selected_driver;
    *own_index = index;
    if (selected_driver)
        return MORAINE_OK;

    moraine_error reasons = {0};
    for (size_t i = 0; i < MR_COUNT(VENDORS); i++) {
        uint32_t gpus = count_gpus(VENDORS[i](), &reasons);
        if (*own_index < gpus) {
            *driver = &VENDORS[i]()->table;
            return MORAINE_OK;
        }
        *own_index -= gpus;
    }
    if (*own_index == index)
        return mr_fail(error, MORAINE_ERROR_DEVICE, "%s", reasons.message);
    return mr_fail(error, MORAINE_ERROR_DEVICE,
                   "there is no GPU %u: the drivers find %u, numbered from 0%s%s", index, index - *own_index,
                   reasons.message[0] ? "; " : "", reasons.message);
}

uint32_t mr_device_count(void) {
    if (selected_driver)
        return selected_driver->gpu_count ? selected_driver->gpu_count() : 1;
    uint32_t count = 0;
    for (size_t i = 0; i < MR_COUNT(VENDORS); i++)
        count += count_gpus(VENDORS[i](), &(moraine_error){0});
    return count;
}

/* A GPU that does not suit "auto" comes with a reason. */
static bool suits_auto(const mr_driver *driver, uint32_t own_index, uint32_t index, mr_device_info *info,
                       moraine_error *reasons) {
    moraine_error reason;
    if (driver->probe(own_index, info, &reason) == MORAINE_OK) {
        if (!info->integrated || info->multiprocessors >= MIN_INTEGRATED_MULTIPROCESSORS)
            return true;
        mr_error_set(&reason, MORAINE_ERROR_DEVICE,
                     "the %s is a small integrated GPU, which is used only on request: --devices %u",
                     info->name, index);
    }
    add_reason(reasons, reason.message);
    return false;
}

moraine_status mr_device_choose(uint32_t *index, moraine_error *error) {
    *index = 0;
    moraine_error unsuited = {0}, absent = {0};
    for (; selected_driver && *index < mr_device_count(); ++*index)
        if (suits_auto(selected_driver, *index, *index, &(mr_device_info){0}, &unsuited))
            return MORAINE_OK;
    bool found = false;
    for (uint32_t i = 0, number = 0; !selected_driver && i < MR_COUNT(VENDORS); i++) {
        uint32_t gpus = count_gpus(VENDORS[i](), &absent);
        for (uint32_t own = 0; own < gpus; own++, number++) {
            mr_device_info info = {0};
            if (!suits_auto(&VENDORS[i]()->table, own, number, &info, &unsuited) ||
                (found && info.integrated))
                continue;
            *index = number;
            found = true;
            if (!info.integrated)
                return MORAINE_OK;
        }
    }
    if (found)
        return MORAINE_OK;
    /* What is wrong with a GPU that is there matters more than a missing vendor. */
    if (absent.message[0])
        add_reason(&unsuited, absent.message);
    return mr_fail(error, MORAINE_ERROR_DEVICE, "%s", unsuited.message);
}
