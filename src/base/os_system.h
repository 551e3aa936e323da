/* The operating system: its version and its settings, for a report. */
#ifndef MR_BASE_OS_SYSTEM_H
#define MR_BASE_OS_SYSTEM_H

#include <stdint.h>

/* Zeros and empty text stand for what it does not say, here and below. */
typedef struct mr_system {
    char name[160];
    char huge_pages[16];
    uint64_t ram_installed;
    uint64_t locked_limit, file_limit; /* the second as far as it can be raised; UINT64_MAX is no limit */
} mr_system;

mr_system mr_system_describe(void);

typedef struct mr_pci_device {
    uint32_t lanes;   /* now, of the slowest link between it and the processor, */
    double transfers; /* a second */
    char firmware[16];
} mr_pci_device;

/* `bus_id` is a PCI address, such as 0000:03:00.0. /sys is looked for below the folder `root`. */
mr_pci_device mr_pci_describe(const char *root, const char *bus_id);

/* For mr_descriptor_read past the system's cache, of whole pages of 4 KiB. -1 if that cannot be had. */
int mr_descriptor_open_uncached(const char *path);

#endif
