/* What NVIDIA's management library knows about a GPU without a context. The library is optional, and in
 * containers and under WSL it may answer only some questions. */
#ifndef MR_DEVICE_NVML_H
#define MR_DEVICE_NVML_H

#include "base/error.h"

#define MR_NVML_MAX_PROCESSES 128

/* Laid out as the library's first, unversioned structure. */
typedef struct mr_nvml_process {
    unsigned pid; /* outside any container */
    unsigned long long bytes;
} mr_nvml_process;

typedef struct mr_nvml_reading {
    bool knows_free, knows_processes, drives_display;
    char release[80]; /* of the driver; may be empty */
    uint64_t free;
    unsigned process_count;
    mr_nvml_process processes[MR_NVML_MAX_PROCESSES];
} mr_nvml_reading;

/* `bus_id` is the GPU's PCI address, because the two libraries number GPUs differently. */
void mr_nvml_read(const char *bus_id, mr_nvml_reading *reading);
/* 0 if the process is not listed or its size is hidden. */
uint64_t mr_nvml_process_bytes(const mr_nvml_reading *reading, unsigned pid);
/* The library's name for this process, from readings before and after it made its context: its own pid if
 * that is listed, or else the only new one. */
bool mr_nvml_identify(const mr_nvml_reading *before, const mr_nvml_reading *after, unsigned *pid);

#endif
