/* Files and folders on Windows. */
#include "base/os.h"

#include "base/os_disk.h"
#include "base/windows/win32.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static moraine_status map_file(mr_file *file, moraine_error *error) {
    /* Without FILE_SHARE_WRITE, nobody can change the bytes while they are mapped. */
    const mr_wide_path wide = mr_widen(file->path);
    HANDLE handle = CreateFileW(wide.text, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL,
                                OPEN_EXISTING, FILE_FLAG_OVERLAPPED, NULL);
    const char *failure = handle == INVALID_HANDLE_VALUE ? mr_win32_failure() : NULL;
    file->descriptor = failure ? -1 : mr_descriptor_of(handle);
    if (failure ? mr_is_folder(file->path) : GetFileType(handle) != FILE_TYPE_DISK)
        return mr_fail(error, MORAINE_ERROR_IO, "cannot open %s: it is not a regular file", file->path);
    if (failure || !mr_descriptor_version(file->descriptor, &file->version))
        return mr_fail(error, MORAINE_ERROR_IO, "cannot open %s: %s", file->path,
                       failure ? failure : mr_win32_failure());
    const uint64_t size = file->version.size;
    if (size == 0)
        return MORAINE_OK;
    HANDLE section = CreateFileMappingW(handle, NULL, PAGE_READONLY, 0, 0, NULL);
    file->data = section ? MapViewOfFile(section, FILE_MAP_READ, 0, 0, size) : NULL;
    if (!file->data)
        mr_error_set(error, MORAINE_ERROR_IO, "cannot map the %" PRIu64 " bytes of %s: %s", size, file->path,
                     mr_win32_failure());
    if (section)
        CloseHandle(section);
    file->size = size;
    file->cache = MR_CACHE_UNKNOWN;
    return file->data ? MORAINE_OK : MORAINE_ERROR_IO;
}

moraine_status mr_file_wrap(mr_file *file, const char *name, const uint8_t *data, uint64_t size,
                            moraine_error *error) {
    *file = (mr_file){.path = strdup(name), .data = data, .size = size, .descriptor = -1};
    file->cache = MR_CACHE_ALL;
    return file->path ? MORAINE_OK : mr_fail_memory(error, "a file's name");
}

moraine_status mr_file_open(mr_file *file, const char *path, moraine_error *error) {
    MR_TRY(mr_file_wrap(file, path, NULL, 0, error));
    moraine_status status = map_file(file, error);
    if (status != MORAINE_OK)
        mr_file_close(file);
    return status;
}

void mr_file_close(mr_file *file) {
    if (file->path && file->descriptor >= 0) {
        if (file->data)
            UnmapViewOfFile(file->data);
        mr_descriptor_close(file->descriptor);
    }
    free(file->path);
    *file = (mr_file){.descriptor = -1};
}

moraine_status mr_file_read(const mr_file *file, const uint8_t *source, size_t bytes, void *destination,
                            moraine_error *error) {
    if (file->descriptor < 0) {
        memcpy(destination, source, bytes);
        return MORAINE_OK;
    }
    const uint64_t offset = (uint64_t)(source - file->data);
    for (size_t done = 0; done < bytes;) {
        int64_t got =
            mr_descriptor_read(file->descriptor, offset + done, (uint8_t *)destination + done, bytes - done);
        if (got <= 0)
            return mr_fail(error, MORAINE_ERROR_IO, "cannot read %zu bytes at offset %" PRIu64 " of %s: %s",
                           bytes, offset, file->path,
                           got == 0 ? "the file has shrunk since it was opened" : mr_win32_failure());
        done += (size_t)got;
    }
    return MORAINE_OK;
}

/* Windows does not say what it has cached. */
bool mr_file_try_read(const mr_file *file, const uint8_t *source, size_t bytes, void *destination) {
    return file->cache == MR_CACHE_ALL && mr_file_read(file, source, bytes, destination, NULL) == MORAINE_OK;
}

/* The handle is overlapped, so threads can share it. */
mr_file mr_file_borrow(const mr_file *file) {
    return (mr_file){.path = file->path,
                     .data = file->data,
                     .size = file->size,
                     .descriptor = file->descriptor,
                     .cache = file->cache};
}

void mr_file_return(const mr_file *file, const mr_file *borrowed) {
    (void)file, (void)borrowed;
}

/* The pages go to the standby list, where both the mapping and reads find them. */
void mr_file_prefetch(const mr_file *file, const uint8_t *source, size_t bytes) {
    WIN32_MEMORY_RANGE_ENTRY range = {(void *)source, bytes};
    if (file->cache != MR_CACHE_ALL && bytes > 0)
        PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
}

bool mr_is_folder(const char *path) {
    const mr_wide_path wide = mr_widen(path);
    const DWORD attributes = GetFileAttributesW(wide.text);
    return attributes != INVALID_FILE_ATTRIBUTES && attributes & FILE_ATTRIBUTE_DIRECTORY;
}

moraine_status mr_folder_list(const char *path,
                              moraine_status (*visit)(void *user, const char *name, moraine_error *error),
                              void *user, moraine_error *error) {
    const mr_wide_path pattern = mr_widen(mr_path_of("%s/*", path).text);
    WIN32_FIND_DATAW entry;
    HANDLE search = FindFirstFileExW(pattern.text, FindExInfoBasic, &entry, FindExSearchNameMatch, NULL, 0);
    if (search == INVALID_HANDLE_VALUE)
        return mr_fail(error, MORAINE_ERROR_IO, "cannot list %s: %s", path, mr_win32_failure());
    moraine_status status;
    do
        status = visit(user, mr_narrow(entry.cFileName).text, error);
    while (status == MORAINE_OK && FindNextFileW(search, &entry));
    FindClose(search);
    return status;
}
