/* Loading libamdhip64, and the differences between its releases. */
#include "base/numbers.h"
#include "base/os_library.h"
#include "device/hip_api.h"
#include "device/libraries.h"

#include <string.h>

static mr_result tell_no_time(float *milliseconds, void *from, void *to) {
    (void)from, (void)to;
    *milliseconds = 0;
    return MR_RESULT_OK;
}

moraine_status mr_hip_load(mr_hip *hip, moraine_error *error) {
    void *library = NULL;
    MR_TRY(mr_hip_library_open(&library, error));
    hip->old_properties = !mr_library_symbol(library, MR_HIP_6_PROPERTIES_SYMBOL);
#define SYMBOL(member, name) {#name, offsetof(mr_hip, member)},
    const mr_symbol symbols[] = {
        MR_HIP_SYMBOLS(SYMBOL){hip->old_properties ? MR_HIP_5_PROPERTIES_SYMBOL : MR_HIP_6_PROPERTIES_SYMBOL,
                               offsetof(mr_hip, properties)}};
    const char *missing = mr_symbols_find(library, symbols, MR_COUNT(symbols), hip);
    if (!mr_hip_times_events)
        hip->base.table.event_elapsed = tell_no_time;

    const char *path = mr_library_path(mr_library_symbol(library, symbols[0].name));
    hip->path = path ? path : "libamdhip64";
    if (missing)
        return mr_fail(error, MORAINE_ERROR_DEVICE,
                       "AMD's HIP runtime (%s) lacks %s: install another ROCm, 5.7 or later", hip->path,
                       missing);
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
