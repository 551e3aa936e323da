/* Gives a copy of the program one GPU, which can be probed and nothing else. */
#include "device/driver.h"

static moraine_status probe(uint32_t index, mr_device_info *info, moraine_error *error) {
    *info = (mr_device_info){.name = "Local GPU", .vram_total = 17179869184, .driver = "CUDA 12.8"};
    return index ? mr_fail(error, MORAINE_ERROR_DEVICE, "there is one GPU") : MORAINE_OK;
}

__attribute__((constructor)) static void install(void) {
    static const mr_driver driver = {.probe = probe};
    mr_driver_select(&driver);
}
