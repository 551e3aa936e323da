/* The system's version, limits and PCI devices on Linux. */
#include "base/os_system.h"

#include "base/path.h"

#include <ctype.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <unistd.h>

typedef struct line {
    char text[128];
} line;

static line first_line(mr_path path) {
    line first = {""};
    FILE *file = fopen(path.text, "re");
    if (!file)
        return first;
    if (!fgets(first.text, sizeof first.text, file))
        first.text[0] = '\0';
    fclose(file);
    return first;
}

static uint64_t amount(rlim_t limit) {
    return limit == RLIM_INFINITY ? UINT64_MAX : limit;
}

mr_system mr_system_describe(void) {
    mr_system system = {.ram_installed = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE)};
    struct utsname names;
    if (uname(&names) == 0)
        snprintf(system.name, sizeof system.name, "%s %s", names.sysname, names.release);
    const line choices = first_line(mr_path_of("/sys/kernel/mm/transparent_hugepage/enabled"));
    sscanf(choices.text + strcspn(choices.text, "["), "[%15[a-z]", system.huge_pages);
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) == 0)
        system.locked_limit = amount(limit.rlim_cur);
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        system.file_limit = amount(limit.rlim_max);
    return system;
}

/* A Radeon has a switch of its own, behind which its link is always the fastest. So the bridges count too. */
mr_pci_device mr_pci_describe(const char *root, const char *bus_id) {
    mr_pci_device device = {0};
    char address[32] = "";
    for (size_t i = 0; bus_id[i] && i + 1 < sizeof address; i++)
        address[i] = (char)tolower((unsigned char)bus_id[i]);
    mr_path folder = mr_path_of("%s/sys/bus/pci/devices/%s", root, address);
    const unsigned long firmware =
        strtoul(first_line(mr_path_of("%s/fw_version/mes_fw_version", folder.text)).text, NULL, 16);
    if (firmware) /* the upper bits are the version of its interface */
        snprintf(device.firmware, sizeof device.firmware, "0x%lx", firmware & 0xfff);

    for (;; folder = mr_path_of("%s/..", folder.text)) {
        const uint32_t lanes =
            (uint32_t)strtoul(first_line(mr_path_of("%s/current_link_width", folder.text)).text, NULL, 10);
        const double transfers =
            1e9 * strtod(first_line(mr_path_of("%s/current_link_speed", folder.text)).text, NULL);
        if (lanes * transfers <= 0)
            return device;
        if (!device.lanes || lanes * transfers < device.lanes * device.transfers) {
            device.lanes = lanes;
            device.transfers = transfers;
        }
    }
}

int mr_descriptor_open_uncached(const char *path) {
    return open(path, O_RDONLY | O_DIRECT | O_CLOEXEC);
}
