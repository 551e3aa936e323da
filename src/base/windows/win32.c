/* Helpers over Win32: wide paths, error messages and folders. */
#include "base/windows/win32.h"

#include "base/numbers.h"
#include "base/os.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <wchar.h>

mr_wide_path mr_widen(const char *path) {
    enum { ROOM = MR_PATH_MAX - 8 };
    mr_wide_path given, full, result;
    result.text[0] = 0;
    if (!MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, given.text, ROOM))
        return result;
    const DWORD length = GetFullPathNameW(given.text, ROOM, full.text, NULL);
    if (!length || length >= ROOM)
        return result;
    const bool shared = !wcsncmp(full.text, L"\\\\", 2);
    if (shared && (full.text[2] == '?' || full.text[2] == '.')) /* it has that form, or names a device */
        return full;
    swprintf(result.text, MR_PATH_MAX, L"\\\\?\\%ls%ls", shared ? L"UNC" : L"", full.text + shared);
    return result;
}

mr_path mr_narrow(const wchar_t *path) {
    mr_path whole;
    if (!WideCharToMultiByte(CP_UTF8, 0, path, -1, whole.text, sizeof whole.text, NULL, NULL))
        whole.text[0] = '\0';
    if (!strncmp(whole.text, "\\\\?\\UNC\\", 8))
        return mr_path_of("\\%s", whole.text + 7);
    return !strncmp(whole.text, "\\\\?\\", 4) && whole.text[4] && whole.text[5] == ':'
               ? mr_path_of("%s", whole.text + 4)
               : whole;
}

HANDLE mr_win32_open(const char *path, DWORD access, DWORD disposition, DWORD flags) {
    const mr_wide_path wide = mr_widen(path);
    return CreateFileW(wide.text, access, MR_SHARE_ALL, NULL, disposition, flags, NULL);
}

const char *mr_win32_failure(void) {
    static _Thread_local char message[256];
    const DWORD code = GetLastError();
    DWORD length = FormatMessageA(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS |
                                      FORMAT_MESSAGE_MAX_WIDTH_MASK,
                                  NULL, code, 0, message, sizeof message, NULL);
    while (length && strchr(". \r\n", message[length - 1]))
        message[--length] = '\0';
    if (!length)
        snprintf(message, sizeof message, "Windows error %lu", code);
    return message;
}

bool mr_win32_check(bool done) {
    static const struct {
        DWORD code;
        int number;
    } meanings[] = {
        {ERROR_FILE_NOT_FOUND, ENOENT},      {ERROR_PATH_NOT_FOUND, ENOENT},
        {ERROR_INVALID_DRIVE, ENOENT},       {ERROR_INVALID_NAME, ENOENT},
        {ERROR_DIRECTORY, ENOTDIR},          {ERROR_ACCESS_DENIED, EACCES},
        {ERROR_PRIVILEGE_NOT_HELD, EPERM},   {ERROR_WRITE_PROTECT, EROFS},
        {ERROR_SHARING_VIOLATION, EBUSY},    {ERROR_USER_MAPPED_FILE, EBUSY},
        {ERROR_LOCK_VIOLATION, EWOULDBLOCK}, {ERROR_FILE_EXISTS, EEXIST},
        {ERROR_ALREADY_EXISTS, EEXIST},      {ERROR_DISK_FULL, ENOSPC},
        {ERROR_HANDLE_DISK_FULL, ENOSPC},    {ERROR_NOT_ENOUGH_QUOTA, ENOMEM},
        {ERROR_FILE_TOO_LARGE, EFBIG},       {ERROR_FILENAME_EXCED_RANGE, ENAMETOOLONG},
        {ERROR_NOT_ENOUGH_MEMORY, ENOMEM},   {ERROR_NO_SYSTEM_RESOURCES, ENOMEM},
    };
    if (done)
        return true;
    const DWORD code = GetLastError();
    errno = EIO;
    for (size_t i = 0; i < MR_COUNT(meanings); i++)
        if (meanings[i].code == code)
            errno = meanings[i].number;
    return false;
}

bool mr_win32_create_folders(const char *path, SECURITY_ATTRIBUTES *rights) {
    mr_path part = mr_path_of("%s/", path);
    bool made = false;
    SetLastError(ERROR_FILENAME_EXCED_RANGE);
    /* The first parts may be a drive or a server, which cannot be created, so only the last one counts. */
    for (char *end = strpbrk(part.text, "/\\"); end; end = strpbrk(end + 1, "/\\")) {
        const char next = end[1];
        end[1] = '\0';
        const mr_wide_path wide = mr_widen(part.text);
        made = mr_is_folder(part.text) || CreateDirectoryW(wide.text, rights) ||
               (GetLastError() == ERROR_ALREADY_EXISTS && mr_is_folder(part.text));
        end[1] = next;
    }
    return made;
}
