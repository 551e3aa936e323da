#include "base/os_system.h"

#include "base/windows/win32.h"

mr_system mr_system_describe(void) {
    MEMORYSTATUSEX memory = {.dwLength = sizeof memory};
    GlobalMemoryStatusEx(&memory);
    return (mr_system){.name = "Windows", .ram_installed = memory.ullTotalPhys};
}

mr_pci_device mr_pci_describe(const char *root, const char *bus_id) {
    (void)root;
    (void)bus_id;
    return (mr_pci_device){0};
}

int mr_descriptor_open_uncached(const char *path) {
    return mr_descriptor_of(mr_win32_open(path, GENERIC_READ, OPEN_EXISTING, FILE_FLAG_NO_BUFFERING));
}
