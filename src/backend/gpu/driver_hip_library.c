/* Finding libamdhip64, and the differences between its releases. */
#include "backend/gpu/hip_api.h"
#include "base/numbers.h"
#include "base/path.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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

static moraine_status open_library(void **library, moraine_error *error) {
    mr_path path;
    if (find_chosen(&path)) {
        *library = dlopen(path.text, RTLD_NOW | RTLD_LOCAL);
        return *library ? MORAINE_OK
                        : mr_fail(error, MORAINE_ERROR_DEVICE,
                                  "AMD's HIP runtime (%s) does not load: %s. Install ROCm again", path.text,
                                  dlerror());
    }
    for (size_t i = 0; i < MR_COUNT(NAMES); i++) {
        *library = dlopen(NAMES[i], RTLD_NOW | RTLD_LOCAL);
        if (*library)
            return MORAINE_OK;
    }
    return mr_fail(
        error, MORAINE_ERROR_DEVICE,
        "an AMD GPU needs the HIP runtime, libamdhip64: install ROCm 5.7 or later, or set ROCM_PATH "
        "to its folder");
}

moraine_status mr_hip_load(mr_hip *hip, moraine_error *error) {
    void *library = NULL;
    MR_TRY(open_library(&library, error));
    hip->old_properties = !dlsym(library, MR_HIP_6_PROPERTIES_SYMBOL);
#define SYMBOL(member, name) {#name, offsetof(mr_hip, member)},
    const mr_symbol symbols[] = {
        MR_HIP_SYMBOLS(SYMBOL){hip->old_properties ? MR_HIP_5_PROPERTIES_SYMBOL : MR_HIP_6_PROPERTIES_SYMBOL,
                               offsetof(mr_hip, properties)}};
    const char *missing = mr_symbols_find(library, symbols, MR_COUNT(symbols), hip);

    Dl_info origin;
    hip->path = dladdr(dlsym(library, symbols[0].name), &origin) ? origin.dli_fname : "libamdhip64";
    if (missing)
        return mr_fail(error, MORAINE_ERROR_DEVICE,
                       "AMD's HIP runtime (%s) lacks %s: install a ROCm from 5.7 to 7", hip->path, missing);
    return MORAINE_OK;
}

mr_result mr_hip_read_properties(const mr_hip *hip, int device, mr_hip_properties *properties) {
    _Alignas(16) char bytes[MR_HIP_PROPERTIES_BYTES] = {0};
    mr_result result = hip->properties(bytes, device);
#define COPY(member, type, count, old_offset, offset)                                                        \
    memcpy(properties->member, bytes + (const size_t[]){offset, old_offset}[hip->old_properties],            \
           sizeof properties->member);
    MR_HIP_PROPERTIES(COPY)
    properties->name[sizeof properties->name - 1] = '\0';
    properties->gcnArchName[sizeof properties->gcnArchName - 1] = '\0';
    return result;
}
