/* Shared folders on Windows. */
#include "base/os_shared.h"

#include "base/os.h"
#include "base/os_disk.h"
#include "base/windows/win32.h"

#include <aclapi.h>
#include <errno.h>
#include <sddl.h>

typedef union identity {
    TOKEN_USER user;
    char bytes[sizeof(TOKEN_USER) + SECURITY_MAX_SID_SIZE];
} identity;

static bool identify(identity *self) {
    HANDLE token;
    DWORD size;
    if (!OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &token))
        return false;
    const bool known = GetTokenInformation(token, TokenUser, self, sizeof *self, &size);
    CloseHandle(token);
    return known;
}

/* All rights for the user and the system, handed down to what is inside, and none inherited. */
static PSECURITY_DESCRIPTOR private_rights(PSID user) {
    char *name;
    PSECURITY_DESCRIPTOR rights = NULL;
    if (!ConvertSidToStringSidA(user, &name))
        return NULL;
    const mr_path text = mr_path_of("D:P(A;OICI;FA;;;%s)(A;OICI;FA;;;SY)", name);
    LocalFree(name);
    ConvertStringSecurityDescriptorToSecurityDescriptorA(text.text, SDDL_REVISION_1, &rights, NULL);
    return rights;
}

/* What an elevated user creates belongs to the administrators. On FAT, everything belongs to everyone. */
static bool may_own(PSID owner, PSID user) {
    return !owner || EqualSid(owner, user) || IsWellKnownSid(owner, WinBuiltinAdministratorsSid) ||
           IsWellKnownSid(owner, WinLocalSystemSid) || IsWellKnownSid(owner, WinWorldSid);
}

static moraine_status make_private(const char *path, PSID user, PSECURITY_DESCRIPTOR rights,
                                   moraine_error *error) {
    mr_wide_path wide = mr_widen(path);
    PSID owner = NULL;
    PSECURITY_DESCRIPTOR present = NULL;
    SetLastError(GetNamedSecurityInfoW(wide.text, SE_FILE_OBJECT,
                                       OWNER_SECURITY_INFORMATION | DACL_SECURITY_INFORMATION, &owner, NULL,
                                       NULL, NULL, &present));
    if (GetLastError())
        return mr_fail(error, MORAINE_ERROR_IO, "cannot use %s: %s", path, mr_win32_failure());
    SECURITY_DESCRIPTOR_CONTROL control = 0;
    DWORD revision;
    GetSecurityDescriptorControl(present, &control, &revision);
    const bool ours = may_own(owner, user), has_rights = owner && !IsWellKnownSid(owner, WinWorldSid);
    LocalFree(present);
    if (!ours)
        return mr_fail(error, MORAINE_ERROR_IO, "%s belongs to another user: choose a folder of your own",
                       path);
    if (!has_rights || control & SE_DACL_PROTECTED)
        return MORAINE_OK;
    BOOL listed, defaulted;
    PACL list = NULL;
    GetSecurityDescriptorDacl(rights, &listed, &list, &defaulted);
    SetLastError(SetNamedSecurityInfoW(wide.text, SE_FILE_OBJECT,
                                       DACL_SECURITY_INFORMATION | PROTECTED_DACL_SECURITY_INFORMATION, NULL,
                                       NULL, list, NULL));
    return GetLastError()
               ? mr_fail(error, MORAINE_ERROR_IO, "cannot make %s private: %s", path, mr_win32_failure())
               : MORAINE_OK;
}

moraine_status mr_folder_create_private(const char *path, moraine_error *error) {
    identity self;
    PSECURITY_DESCRIPTOR rights = identify(&self) ? private_rights(self.user.User.Sid) : NULL;
    SECURITY_ATTRIBUTES attributes = {sizeof attributes, rights, FALSE};
    const moraine_status status =
        rights && mr_win32_create_folders(path, &attributes)
            ? make_private(path, self.user.User.Sid, rights, error)
            : mr_fail(error, MORAINE_ERROR_IO, "cannot create %s: %s", path, mr_win32_failure());
    LocalFree(rights);
    return status;
}

moraine_status mr_lock_take(const char *path, double seconds, int *lock, moraine_error *error) {
    *lock = mr_descriptor_open(path, MR_OPEN_LOCK);
    if (*lock < 0)
        return mr_fail(error, MORAINE_ERROR_IO, "cannot open %s: %s", path, mr_win32_failure());
    const double deadline = mr_seconds() + seconds;
    while (!mr_descriptor_try_lock(*lock)) {
        if (errno != EWOULDBLOCK || mr_seconds() > deadline) {
            const char *failure = errno == EWOULDBLOCK ? "another process keeps it" : mr_win32_failure();
            mr_descriptor_close(*lock);
            return mr_fail(error, MORAINE_ERROR_IO, "cannot lock %s: %s", path, failure);
        }
        Sleep(10);
    }
    return MORAINE_OK;
}

void mr_lock_release(int lock) {
    mr_descriptor_close(lock);
}

void mr_file_discard(const char *path) {
    DeleteFileW(mr_widen(path).text);
}

void mr_folder_discard(const char *path) {
    RemoveDirectoryW(mr_widen(path).text);
}

void mr_file_touch(const char *path) {
    HANDLE file = mr_win32_open(path, FILE_WRITE_ATTRIBUTES, OPEN_EXISTING, 0);
    if (file == INVALID_HANDLE_VALUE)
        return;
    FILETIME now;
    GetSystemTimePreciseAsFileTime(&now);
    SetFileTime(file, NULL, NULL, &now);
    CloseHandle(file);
}

double mr_file_changed(const char *path) {
    WIN32_FILE_ATTRIBUTE_DATA about;
    if (!GetFileAttributesExW(mr_widen(path).text, GetFileExInfoStandard, &about))
        return 0;
    return 1e-7 * (double)((uint64_t)about.ftLastWriteTime.dwHighDateTime << 32 |
                           about.ftLastWriteTime.dwLowDateTime);
}
