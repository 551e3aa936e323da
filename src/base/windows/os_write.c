/* Changing files on Windows. */
#include "base/os_write.h"

#include "base/os_disk.h"
#include "base/os_process.h"
#include "base/os_shared.h"
#include "base/windows/win32.h"

#include <inttypes.h>

bool mr_path_exists(const char *path) {
    const mr_wide_path wide = mr_widen(path);
    if (GetFileAttributesW(wide.text) != INVALID_FILE_ATTRIBUTES)
        return true;
    const DWORD failure = GetLastError();
    return failure != ERROR_FILE_NOT_FOUND && failure != ERROR_PATH_NOT_FOUND &&
           failure != ERROR_INVALID_NAME;
}

static bool write_all(int descriptor, const uint8_t *bytes, size_t size) {
    for (size_t done = 0; done < size;) {
        const int64_t written = mr_descriptor_write(descriptor, done, bytes + done, size - done);
        if (written <= 0)
            return false;
        done += (size_t)written;
    }
    return mr_descriptor_sync(descriptor);
}

moraine_status mr_file_replace(const char *path, const void *bytes, size_t size, moraine_error *error) {
    const mr_path folder = mr_path_of("%.*s.", (int)(mr_path_name(path) - path), path);
    if (!mr_is_folder(folder.text) && !mr_win32_create_folders(folder.text, NULL))
        return mr_fail(error, MORAINE_ERROR_IO, "cannot create the folder of %s: %s", path,
                       mr_win32_failure());
    uint32_t tag = 0;
    mr_entropy(&tag, sizeof tag);
    const mr_path draft = mr_path_of("%s.%06" PRIx32, path, tag >> 8);
    const int descriptor = mr_descriptor_of(mr_win32_open(draft.text, GENERIC_WRITE, CREATE_NEW, 0));
    const char *failure = descriptor >= 0 && write_all(descriptor, bytes, size) ? NULL : mr_win32_failure();
    if (descriptor >= 0) {
        mr_descriptor_close(descriptor);
        if (!failure && !mr_path_rename(draft.text, path))
            failure = mr_win32_failure();
        if (failure)
            mr_file_discard(draft.text);
    }
    return failure ? mr_fail(error, MORAINE_ERROR_IO, "cannot write %s: %s", path, failure) : MORAINE_OK;
}

/* Unlocking pages that are not locked moves them to the standby list, which counts as free RAM. */
void mr_file_evict(const mr_file *file, const uint8_t *source, size_t bytes) {
    if (file->cache != MR_CACHE_ALL && bytes > 0)
        VirtualUnlock((void *)source, bytes);
}
