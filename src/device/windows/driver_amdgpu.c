/* Windows has no amdgpu. What it knows of a GPU's memory comes through base/os_vram.h. */
#include "device/driver_amdgpu.h"

moraine_status mr_amdgpu_check_access(moraine_error *error) {
    (void)error;
    return MORAINE_OK;
}

void mr_amdgpu_read(const char *bus_id, mr_amdgpu_reading *reading) {
    (void)bus_id;
    *reading = (mr_amdgpu_reading){.registration = MR_REGISTRATION_ALIAS};
}
