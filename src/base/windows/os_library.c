/* Windows' usual search includes the current folder and the program's, where a download may have left
 * anything. Here a library comes from System32 or from the absolute path given, and so does all that it
 * needs. */
#include "base/os_library.h"

#include "base/windows/win32.h"

#include <stdio.h>
#include <string.h>

static _Thread_local char failure[512];

void *mr_library_open(const char *name) {
    mr_path path = mr_path_of("%s", name);
    if (!mr_path_is_absolute(name)) {
        mr_wide_path system = {L""};
        GetSystemDirectoryW(system.text, MR_PATH_MAX);
        path = mr_path_of("%s/%s", mr_narrow(system.text).text, mr_path_name(name));
    }
    /* In the plain form, since drivers find their other files by their own path. */
    DWORD mode;
    SetThreadErrorMode(SEM_FAILCRITICALERRORS, &mode);
    HMODULE library = LoadLibraryExA(mr_narrow(mr_widen(path.text).text).text, NULL,
                                     LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR | LOAD_LIBRARY_SEARCH_SYSTEM32);
    if (!library)
        snprintf(failure, sizeof failure, "%s: %s", name, mr_win32_failure());
    SetThreadErrorMode(mode, NULL);
    return library;
}

const char *mr_library_failure(void) {
    return failure;
}

void *mr_library_symbol(void *library, const char *name) {
    return (void *)GetProcAddress(library, name);
}

const char *mr_library_path(const void *symbol) {
    HMODULE library;
    mr_wide_path path;
    if (!GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS |
                                GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
                            symbol, &library) ||
        !GetModuleFileNameW(library, path.text, MR_PATH_MAX))
        return NULL;
    return strdup(mr_narrow(path.text).text);
}
