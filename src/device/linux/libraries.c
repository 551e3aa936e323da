/* Finding the vendors' libraries on Linux. */
#include "device/libraries.h"

#include "base/os.h"
#include "base/os_library.h"
#include "base/path.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char mr_cuda_library_name[] = "libcuda.so.1", mr_nvml_library_name[] = "libnvidia-ml.so.1";
const bool mr_hip_times_events = true;

#define NAME "libamdhip64.so.%d"

/* The newest release in a folder. */
static bool find_in(mr_path folder, mr_path *path) {
    for (int number = MR_HIP_HIGHEST_SONAME; number >= MR_HIP_LOWEST_SONAME; number--) {
        *path = mr_path_of("%s/" NAME, folder.text, number);
        if (access(path->text, F_OK) == 0)
            return true;
    }
    return false;
}

typedef struct search {
    const char *rocm;
    mr_path core, library; /* the newest so far */
} search;

static moraine_status visit_core(void *user, const char *name, moraine_error *error) {
    (void)error;
    search *s = user;
    mr_path library;
    if (strncmp(name, "core-", 5) == 0 && isdigit((unsigned char)name[5]) &&
        strverscmp(name, s->core.text) > 0 && find_in(mr_path_of("%s/%s/lib", s->rocm, name), &library)) {
        s->core = mr_path_of("%s", name);
        s->library = library;
    }
    return MORAINE_OK;
}

/* From 7.14 on, each release has a folder core-X.Y, and only a full installation links `lib` to one. */
static bool find_in_rocm(const char *rocm, mr_path *path) {
    search s = {.rocm = rocm};
    mr_folder_list(rocm, visit_core, &s, NULL);
    *path = s.library;
    return s.core.text[0] || find_in(mr_path_of("%s/lib", rocm), path) ||
           find_in(mr_path_of("%s/lib64", rocm), path);
}

/* Folders are tried one by one, so that a release that the user points at beats a newer one elsewhere, and
 * AMD's own packages beat a distribution's, which are often older. */
static bool find_chosen(mr_path *path) {
    const char *rocm = getenv("ROCM_PATH");
    if (rocm && *rocm && find_in_rocm(rocm, path))
        return true;
    for (const char *list = getenv("LD_LIBRARY_PATH"); list && *list; list += *list == ':') {
        size_t length = strcspn(list, ":");
        if (length && find_in(mr_path_of("%.*s", (int)length, list), path))
            return true;
        list += length;
    }
    return find_in_rocm("/opt/rocm", path);
}

/* By default the runtime registers pageable memory by itself (see pinning.h): all that hipHostMalloc gives,
 * and the source of a large copy. Only these variables make it use the driver's memory and its staging
 * buffers. The size is in KiB or MiB, by release. */
static void avoid_userptr(void) {
    setenv("HSA_USERPTR_FOR_PAGED_MEM", "0", false);
    setenv("GPU_PINNED_MIN_XFER_SIZE", "1048576", false);
}

moraine_status mr_hip_library_open(void **library, moraine_error *error) {
    avoid_userptr();
    mr_path path;
    if (find_chosen(&path)) {
        *library = mr_library_open(path.text);
        return *library ? MORAINE_OK
                        : mr_fail(error, MORAINE_ERROR_DEVICE,
                                  "AMD's HIP runtime (%s) does not load: %s. Install ROCm again", path.text,
                                  mr_library_failure());
    }
    for (int number = MR_HIP_HIGHEST_SONAME; number >= MR_HIP_LOWEST_SONAME; number--) {
        *library = mr_library_open(mr_path_of(NAME, number).text);
        if (*library)
            return MORAINE_OK;
    }
    return mr_fail(
        error, MORAINE_ERROR_DEVICE,
        "an AMD GPU needs the HIP runtime, libamdhip64: install ROCm 5.7 or later, or set ROCM_PATH "
        "to its folder");
}
