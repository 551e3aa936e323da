/* Files are opened for overlapped use, without which Windows lets only one thread at a time read one. */
#include "base/os_disk.h"

#include "base/numbers.h"
#include "base/os.h"
#include "base/windows/win32.h"

#include <errno.h>
#include <string.h>
#include <wchar.h>
#include <winioctl.h>

#define MAX_TRANSFER (64 * MR_MIB) /* Windows locks the whole buffer in RAM */
#define RENAME_SECONDS 2.0

int mr_descriptor_open(const char *path, mr_open_mode mode) {
    const bool reads = mode == MR_OPEN_READ, updates = mode == MR_OPEN_UPDATE;
    HANDLE file =
        mr_win32_open(path, GENERIC_READ | (reads ? 0 : GENERIC_WRITE), reads ? OPEN_EXISTING : OPEN_ALWAYS,
                      FILE_FLAG_OVERLAPPED | (updates ? FILE_FLAG_OPEN_REPARSE_POINT : 0));
    if (!mr_win32_check(file != INVALID_HANDLE_VALUE))
        return -1;
    FILE_ATTRIBUTE_TAG_INFO kind;
    if (updates && GetFileInformationByHandleEx(file, FileAttributeTagInfo, &kind, sizeof kind) &&
        kind.FileAttributes & FILE_ATTRIBUTE_REPARSE_POINT && IsReparseTagNameSurrogate(kind.ReparseTag)) {
        CloseHandle(file);
        errno = EPERM;
        return -1;
    }
    return mr_descriptor_of(file);
}

void mr_descriptor_close(int descriptor) {
    CloseHandle(mr_handle_of(descriptor));
}

static int64_t transfer(int descriptor, uint64_t offset, void *bytes, size_t count, bool writes) {
    HANDLE file = mr_handle_of(descriptor);
    OVERLAPPED at = {.Offset = (DWORD)offset,
                     .OffsetHigh = (DWORD)(offset >> 32),
                     .hEvent = CreateEventW(NULL, TRUE, FALSE, NULL)};
    if (!mr_win32_check(at.hEvent != NULL))
        return -1;
    DWORD size = (DWORD)MR_MIN(count, MAX_TRANSFER), moved = 0;
    const bool begun =
        (writes ? WriteFile(file, bytes, size, NULL, &at) : ReadFile(file, bytes, size, NULL, &at)) ||
        GetLastError() == ERROR_IO_PENDING;
    const bool done =
        (begun && GetOverlappedResult(file, &at, &moved, TRUE)) || GetLastError() == ERROR_HANDLE_EOF;
    const DWORD failure = GetLastError();
    CloseHandle(at.hEvent);
    SetLastError(failure);
    return mr_win32_check(done) ? (int64_t)moved : -1;
}

int64_t mr_descriptor_read(int descriptor, uint64_t offset, void *bytes, size_t count) {
    return transfer(descriptor, offset, bytes, count, false);
}

int64_t mr_descriptor_write(int descriptor, uint64_t offset, const void *bytes, size_t count) {
    return transfer(descriptor, offset, (void *)bytes, count, true);
}

bool mr_descriptor_size(int descriptor, uint64_t *size) {
    LARGE_INTEGER length = {0};
    const bool known = mr_win32_check(GetFileSizeEx(mr_handle_of(descriptor), &length));
    *size = (uint64_t)length.QuadPart;
    return known;
}

/* Windows counts tenths of microseconds since 1601. */
static int64_t nanoseconds(LARGE_INTEGER time) {
    return (int64_t)(((uint64_t)time.QuadPart - 116444736000000000) * 100);
}

bool mr_descriptor_version(int descriptor, mr_file_version *version) {
    HANDLE file = mr_handle_of(descriptor);
    BY_HANDLE_FILE_INFORMATION about = {0};
    FILE_BASIC_INFO times = {0};
    if (!mr_win32_check(GetFileInformationByHandle(file, &about) &&
                        GetFileInformationByHandleEx(file, FileBasicInfo, &times, sizeof times)))
        return false;
    *version = (mr_file_version){.volume = about.dwVolumeSerialNumber,
                                 .index = (uint64_t)about.nFileIndexHigh << 32 | about.nFileIndexLow,
                                 .size = (uint64_t)about.nFileSizeHigh << 32 | about.nFileSizeLow,
                                 .modified = nanoseconds(times.LastWriteTime),
                                 .changed = times.ChangeTime.QuadPart ? nanoseconds(times.ChangeTime) : 0,
                                 .links = about.nNumberOfLinks};
    return true;
}

bool mr_descriptor_empty(int descriptor) {
    FILE_END_OF_FILE_INFO end = {0};
    return mr_win32_check(
        SetFileInformationByHandle(mr_handle_of(descriptor), FileEndOfFileInfo, &end, sizeof end));
}

bool mr_descriptor_make_sparse(int descriptor, uint64_t size) {
    HANDLE file = mr_handle_of(descriptor);
    OVERLAPPED call = {0}; /* without an event: nothing else is under way on a new file */
    DWORD returned;
    FILE_END_OF_FILE_INFO end = {.EndOfFile.QuadPart = (LONGLONG)size};
    return mr_win32_check(
        (DeviceIoControl(file, FSCTL_SET_SPARSE, NULL, 0, NULL, 0, &returned, &call) ||
         (GetLastError() == ERROR_IO_PENDING && GetOverlappedResult(file, &call, &returned, TRUE))) &&
        SetFileInformationByHandle(file, FileEndOfFileInfo, &end, sizeof end));
}

bool mr_descriptor_sync(int descriptor) {
    return mr_win32_check(FlushFileBuffers(mr_handle_of(descriptor)));
}

/* Windows' locks also stop reads and writes, so this one is on a byte that no file reaches. */
bool mr_descriptor_try_lock(int descriptor) {
    HANDLE file = mr_handle_of(descriptor);
    OVERLAPPED at = {.OffsetHigh = 1U << 30};
    DWORD unused;
    return mr_win32_check(
        LockFileEx(file, LOCKFILE_EXCLUSIVE_LOCK | LOCKFILE_FAIL_IMMEDIATELY, 0, 1, 0, &at) ||
        (GetLastError() == ERROR_IO_PENDING && GetOverlappedResult(file, &at, &unused, TRUE)));
}

bool mr_disk_is_full(int failure) {
    return failure == ENOSPC || failure == EFBIG;
}

/* ---- Names ---- */

static HANDLE open_any(const char *path) {
    return mr_win32_open(path, FILE_READ_ATTRIBUTES, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS);
}

bool mr_path_examine(const char *path, mr_path_facts *facts) {
    *facts = (mr_path_facts){0};
    if (!wcsncmp(mr_widen(path).text, L"\\\\.\\", 4)) /* a device or a pipe, which a look would use up */
        return true;
    HANDLE file = open_any(path);
    if (!mr_win32_check(file != INVALID_HANDLE_VALUE))
        return false;
    BY_HANDLE_FILE_INFORMATION about;
    FILE_STANDARD_INFO sizes;
    if (GetFileType(file) == FILE_TYPE_DISK && GetFileInformationByHandle(file, &about) &&
        GetFileInformationByHandleEx(file, FileStandardInfo, &sizes, sizeof sizes))
        *facts = (mr_path_facts){.regular = !sizes.Directory,
                                 .size = (uint64_t)sizes.EndOfFile.QuadPart,
                                 .space = (uint64_t)sizes.AllocationSize.QuadPart,
                                 .volume = about.dwVolumeSerialNumber,
                                 .index = (uint64_t)about.nFileIndexHigh << 32 | about.nFileIndexLow};
    CloseHandle(file);
    return true;
}

mr_path mr_path_resolve(const char *path) {
    HANDLE file = open_any(path);
    if (!mr_win32_check(file != INVALID_HANDLE_VALUE))
        return (mr_path){""};
    mr_wide_path final;
    const DWORD length = GetFinalPathNameByHandleW(file, final.text, MR_PATH_MAX, 0);
    CloseHandle(file);
    return length && length < MR_PATH_MAX ? mr_narrow(final.text) : mr_narrow(mr_widen(path).text);
}

/* A file that is open cannot be replaced. Other instances and virus scanners hold one only for a moment. */
bool mr_path_rename(const char *from, const char *to) {
    const mr_wide_path source = mr_widen(from), target = mr_widen(to);
    const double deadline = mr_seconds() + RENAME_SECONDS;
    while (!MoveFileExW(source.text, target.text, MOVEFILE_REPLACE_EXISTING)) {
        const DWORD failure = GetLastError();
        if ((failure != ERROR_ACCESS_DENIED && failure != ERROR_SHARING_VIOLATION) || mr_seconds() > deadline)
            return mr_win32_check(false);
        Sleep(10);
    }
    return true;
}

/* A symbolic link needs Windows' developer mode. */
bool mr_path_link(const char *target, const char *name) {
    const mr_wide_path existing = mr_widen(target), made = mr_widen(name);
    return mr_win32_check(
        CreateHardLinkW(made.text, existing.text, NULL) ||
        CreateSymbolicLinkW(made.text, existing.text, SYMBOLIC_LINK_FLAG_ALLOW_UNPRIVILEGED_CREATE));
}

/* A new file has its folder's rights already. */
void mr_path_share(const char *path) {
    (void)path;
}

uint64_t mr_disk_free_bytes(const char *folder) {
    mr_wide_path path = mr_widen(mr_path_of("%s/", *folder ? folder : ".").text);
    ULARGE_INTEGER free_bytes;
    for (wchar_t *end; (end = wcsrchr(path.text, '\\')) && end > path.text + strlen("\\\\?\\"); *end = 0) {
        end[1] = 0;
        if (GetDiskFreeSpaceExW(path.text, &free_bytes, NULL, NULL))
            return free_bytes.QuadPart;
    }
    return UINT64_MAX;
}
