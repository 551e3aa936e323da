/* The self-test's verdict on a GPU, and the file that keeps it between runs. */
#ifndef MR_SELFTEST_RESULT_FILE_H
#define MR_SELFTEST_RESULT_FILE_H

#include "device/device.h"

typedef enum mr_selftest_outcome {
    MR_UNTESTED,
    MR_USABLE,
    MR_UNUSABLE,
    MR_SELFTEST_CRASHED, /* by a fault that ended the process, or after which it could not open the GPU again
                          */
} mr_selftest_outcome;

typedef struct mr_verdict {
    uint16_t outcome;
    uint16_t presumed;  /* 1 if it was saved in advance by a test that never finished */
    uint32_t fallbacks; /* a sum of mr_fallback */
    char failure[232];  /* the first, in words; empty if there was none */
} mr_verdict;

/* Differs between GPUs, drivers, builds of the kernels and releases of Moraine. */
uint64_t mr_verdict_key(const mr_device_info *gpu);
/* Without a directory, verdicts last as long as the process. One that is missing or unreadable is
 * MR_UNTESTED. */
mr_verdict mr_verdict_load(const char *state_directory, uint64_t key);
/* Leaves a file of a later version alone. */
moraine_status mr_verdict_save(const char *state_directory, uint64_t key, const mr_verdict *verdict,
                               moraine_error *error);

#endif
