/* Both vendors' graphics drivers put their libraries into System32. */
#include "device/libraries.h"

#include "base/os_library.h"
#include "base/os_write.h"
#include "base/path.h"

#include <stdlib.h>

const char mr_cuda_library_name[] = "nvcuda.dll", mr_nvml_library_name[] = "nvml.dll";
const bool mr_hip_times_events = false;

static mr_path hip_name(int number) {
    return number < 6 ? mr_path_of("amdhip64.dll") : mr_path_of("amdhip64_%d.dll", number);
}

/* The newest release in the ROCm or HIP SDK that `variable` names. */
static bool find_in(const char *variable, mr_path *path) {
    const char *folder = getenv(variable);
    if (!folder || !mr_path_is_absolute(folder))
        return false;
    for (int number = MR_HIP_HIGHEST_SONAME; number >= MR_HIP_LOWEST_SONAME; number--) {
        *path = mr_path_of("%s/bin/%s", folder, hip_name(number).text);
        if (mr_path_exists(path->text))
            return true;
    }
    return false;
}

/* The user sets ROCM_PATH. HIP_PATH is set by the SDK's installer, and may be older than the driver. */
moraine_status mr_hip_library_open(void **library, moraine_error *error) {
    mr_path path;
    if (!find_in("ROCM_PATH", &path)) {
        for (int number = MR_HIP_HIGHEST_SONAME; number >= MR_HIP_LOWEST_SONAME; number--)
            if ((*library = mr_library_open(hip_name(number).text)))
                return MORAINE_OK;
        if (!find_in("HIP_PATH", &path))
            return mr_fail(
                error, MORAINE_ERROR_DEVICE,
                "no AMD driver is installed (there is no amdhip64_7.dll or amdhip64_6.dll): a Radeon "
                "needs AMD Software: Adrenalin Edition");
    }
    *library = mr_library_open(path.text);
    return *library ? MORAINE_OK
                    : mr_fail(error, MORAINE_ERROR_DEVICE,
                              "AMD's HIP runtime does not load (%s): install it again", mr_library_failure());
}
