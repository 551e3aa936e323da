/* Direct I/O on Windows. */
#include "base/os_direct.h"

#include "base/os_disk.h"
#include "base/windows/win32.h"

#include <psapi.h>
#include <stdlib.h>

struct mr_direct {
    int descriptor;
};

static bool are_one_file(HANDLE first, HANDLE second) {
    BY_HANDLE_FILE_INFORMATION a, b;
    return GetFileInformationByHandle(first, &a) && GetFileInformationByHandle(second, &b) &&
           a.dwVolumeSerialNumber == b.dwVolumeSerialNumber && a.nFileIndexHigh == b.nFileIndexHigh &&
           a.nFileIndexLow == b.nFileIndexLow;
}

mr_direct *mr_direct_open(const mr_file *file) {
    if (file->cache == MR_CACHE_ALL)
        return NULL;
    HANDLE handle =
        mr_win32_open(file->path, GENERIC_READ, OPEN_EXISTING, FILE_FLAG_OVERLAPPED | FILE_FLAG_NO_BUFFERING);
    if (handle == INVALID_HANDLE_VALUE)
        return NULL;
    /* The name may have passed to another file since the model was opened. */
    mr_direct *direct = are_one_file(handle, mr_handle_of(file->descriptor)) ? malloc(sizeof *direct) : NULL;
    if (direct)
        direct->descriptor = mr_descriptor_of(handle);
    else
        CloseHandle(handle);
    return direct;
}

void mr_direct_close(mr_direct *direct) {
    if (direct)
        mr_descriptor_close(direct->descriptor);
    free(direct);
}

size_t mr_direct_read(const mr_direct *direct, uint64_t offset, size_t bytes, void *destination) {
    size_t done = 0;
    while (done < bytes && done % MR_DIRECT_BLOCK == 0) {
        const int64_t got =
            mr_descriptor_read(direct->descriptor, offset + done, (char *)destination + done, bytes - done);
        if (got <= 0)
            break;
        done += (size_t)got;
    }
    return done;
}

/* Windows tells only of the pages that this process has touched lately, not of its whole cache. */
bool mr_file_is_cached(const mr_file *file, const uint8_t *source) {
    PSAPI_WORKING_SET_EX_INFORMATION page = {.VirtualAddress = (void *)source};
    return file->cache == MR_CACHE_ALL ||
           (K32QueryWorkingSetEx(GetCurrentProcess(), &page, sizeof page) && page.VirtualAttributes.Valid);
}
