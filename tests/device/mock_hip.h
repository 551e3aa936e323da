/* A stand-in for libamdhip64, with GPUs that run nothing. It is built as HIP 5 and as HIP 7. */
#ifndef MR_TESTS_DEVICE_MOCK_HIP_H
#define MR_TESTS_DEVICE_MOCK_HIP_H

#include "device/hip_api.h"

typedef struct mock_runtime {
    /* What the test sets. GPU i is at the PCI address 0000:Ci:00.0. */
    int init_result, module_result, version, count;
    mr_hip_properties gpus[2];
    size_t free;
    int host_result;       /* of hipHostMalloc */
    mr_address aliases[2]; /* where each GPU finds host memory; 0 is where the host does */

    /* What the device layer did. */
    int device, modules, registered;
    bool avoids_userptr; /* by the environment, as it was in hipInit */
    unsigned flags, host_flags;
    char unloaded[32]; /* the images, end to end, as they read when their modules were unloaded */
    char launched[64];
} mock_runtime;

#endif
