/* What the files of this folder share.
 *
 * Text is UTF-8 throughout. The program's manifest makes that the process's code page, so arguments, the
 * environment and the C library's paths need no conversion. */
#ifndef MR_BASE_WINDOWS_WIN32_H
#define MR_BASE_WINDOWS_WIN32_H

#include "base/path.h"

#include <stdint.h>

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

/* As on Linux, an open file stops nobody from using, renaming or removing it. */
#define MR_SHARE_ALL (FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE)

static inline HANDLE mr_handle_of(int descriptor) {
    return LongToHandle(descriptor);
}

static inline int mr_descriptor_of(HANDLE handle) {
    return (int)HandleToLong(handle);
}

typedef struct mr_wide_path {
    wchar_t text[MR_PATH_MAX];
} mr_wide_path;

/* Absolute, and in the form that has no limit of 260 characters. Empty, which names no file, on failure. */
mr_wide_path mr_widen(const char *path);
/* Takes that form too. */
mr_path mr_narrow(const wchar_t *path);
/* CreateFile, with all sharing allowed. */
HANDLE mr_win32_open(const char *path, DWORD access, DWORD disposition, DWORD flags);

/* Windows' words for the calling thread's last error. They last until its next call. */
const char *mr_win32_failure(void);
/* Sets errno to match the last error, unless `done`. Returns `done`. */
bool mr_win32_check(bool done);

/* Creates `path`, and the folders above it that are missing, with these rights or else the inherited ones. */
bool mr_win32_create_folders(const char *path, SECURITY_ATTRIBUTES *rights);

#endif
