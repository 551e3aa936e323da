#include "backend/gpu/libraries.h"

#include "base/numbers.h"
#include "base/os_library.h"
#include "base/path.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char mr_cuda_library_name[] = "libcuda.so.1", mr_nvml_library_name[] = "libnvidia-ml.so.1";
const bool mr_hip_times_events = true;

static const char *const NAMES[] = {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"};

/* The newest release in the first `length` bytes of `folder` and then `below`. */
static bool find_in(const char *folder, size_t length, const char *below, mr_path *path) {
    for (size_t i = 0; length && i < MR_COUNT(NAMES); i++) {
        *path = mr_path_of("%.*s%s/%s", (int)length, folder, below, NAMES[i]);
        if (access(path->text, F_OK) == 0)
            return true;
    }
    return false;
}

/* Folders are tried one by one, so that a release that the user points at beats a newer one elsewhere, and
 * AMD's own packages beat a distribution's, which are often older. */
static bool find_chosen(mr_path *path) {
    const char *rocm = getenv("ROCM_PATH");
    if (rocm && (find_in(rocm, strlen(rocm), "/lib", path) || find_in(rocm, strlen(rocm), "/lib64", path)))
        return true;
    for (const char *list = getenv("LD_LIBRARY_PATH"); list && *list; list += *list == ':') {
        size_t length = strcspn(list, ":");
        if (find_in(list, length, "", path))
            return true;
        list += length;
    }
    return find_in("/opt/rocm", strlen("/opt/rocm"), "/lib", path);
}

moraine_status mr_hip_library_open(void **library, moraine_error *error) {
    mr_path path;
    if (find_chosen(&path)) {
        *library = mr_library_open(path.text);
        return *library ? MORAINE_OK
                        : mr_fail(error, MORAINE_ERROR_DEVICE,
                                  "AMD's HIP runtime (%s) does not load: %s. Install ROCm again", path.text,
                                  mr_library_failure());
    }
    for (size_t i = 0; i < MR_COUNT(NAMES); i++) {
        *library = mr_library_open(NAMES[i]);
        if (*library)
            return MORAINE_OK;
    }
    return mr_fail(
        error, MORAINE_ERROR_DEVICE,
        "an AMD GPU needs the HIP runtime, libamdhip64: install ROCm 5.7 or later, or set ROCM_PATH "
        "to its folder");
}
