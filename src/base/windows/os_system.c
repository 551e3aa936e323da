/* The system's version, limits and PCI devices on Windows. */
#include "base/os_system.h"

#include "base/windows/win32.h"

#include <stdio.h>

mr_system mr_system_describe(void) {
    MEMORYSTATUSEX memory = {.dwLength = sizeof memory};
    GlobalMemoryStatusEx(&memory);
    mr_system system = {.name = "Windows", .ram_installed = memory.ullTotalPhys};
    /* Unlike GetVersionEx, this does not pretend to be the newest Windows that the program knows. */
    HMODULE kernel = GetModuleHandleW(L"ntdll.dll");
    LONG(WINAPI * get_version)(OSVERSIONINFOW *) = (void *)GetProcAddress(kernel, "RtlGetVersion");
    OSVERSIONINFOW version = {.dwOSVersionInfoSize = sizeof version};
    if (get_version && get_version(&version) == 0)
        snprintf(system.name, sizeof system.name, "Windows %lu.%lu.%lu%s", version.dwMajorVersion,
                 version.dwMinorVersion, version.dwBuildNumber,
                 GetProcAddress(kernel, "wine_get_version") ? " (Wine)" : "");
    return system;
}

mr_pci_device mr_pci_describe(const char *root, const char *bus_id) {
    (void)root;
    (void)bus_id;
    return (mr_pci_device){0};
}

int mr_descriptor_open_uncached(const char *path) {
    return mr_descriptor_of(mr_win32_open(path, GENERIC_READ, OPEN_EXISTING, FILE_FLAG_NO_BUFFERING));
}
