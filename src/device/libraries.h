/* Where the vendors' libraries are, which differs between systems. */
#ifndef MR_DEVICE_LIBRARIES_H
#define MR_DEVICE_LIBRARIES_H

#include "base/error.h"

extern const char mr_cuda_library_name[], mr_nvml_library_name[];
/* Whether the HIP runtime's timings of events can be believed. */
extern const bool mr_hip_times_events;

/* The numbers that are tried in the name of HIP's library, from the highest down. ROCm 10's is 7 or 8. */
enum { MR_HIP_HIGHEST_SONAME = 20, MR_HIP_LOWEST_SONAME = 5 };

moraine_status mr_hip_library_open(void **library, moraine_error *error);

#endif
