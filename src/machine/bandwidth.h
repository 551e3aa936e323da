/* Measuring the bandwidth of RAM, a disk and a GPU's PCIe link, in bytes a second. Each takes well under a
 * second on a healthy machine, and gives 0 if it cannot be measured. */
#ifndef MR_MACHINE_BANDWIDTH_H
#define MR_MACHINE_BANDWIDTH_H

#include "device/device.h"

double mr_measure_ram(uint32_t threads, uint64_t ram_available);

typedef struct mr_disk_speed {
    double rate;
    double seconds; /* of one small read from anywhere */
} mr_disk_speed;

/* `path` is as in moraine_machine_examine. */
mr_disk_speed mr_measure_disk(const char *path);

/* Leaves the link awake, which idles at a lower speed. A failure is that of pinning, or of the device. */
moraine_status mr_measure_pcie(mr_device *device, double *rate, moraine_error *error);

#endif
