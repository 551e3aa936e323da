/* Stand-ins for libcuda.so.1 and libnvidia-ml.so.1, with one GPU that runs nothing. A program that links
 * them gets them from dlopen too. */
#ifndef MR_TESTS_DEVICE_MOCK_H
#define MR_TESTS_DEVICE_MOCK_H

#include <stdbool.h>
#include <stdint.h>

#define MOCK_BUS_ID "0000:2B:00.0"
/* The last members of an mr_image: a Zstandard frame with one uncompressed block of four letters. */
#define MOCK_CODE(letters) (const uint8_t *)"\x28\xb5\x2f\xfd\x20\x04\x21\0\0" letters, 13, 4

typedef struct mock_gpu {
    /* What the test sets. */
    int init_result, module_result, green_result, driver_version, capability;
    uint64_t total, others, context_cost; /* VRAM */
    bool display, watchdog;
    bool no_nvml, no_process_list;
    unsigned pid; /* of this process, as the management library sees it */

    /* What the device layer did. */
    int contexts, contexts_ever, modules, functions, dependent_launches;
    unsigned green_multiprocessors; /* of the green context, while there is one */
    bool green_bound;
    char loaded[32]; /* the images, end to end */
    int shared_bytes, carve_out;
    unsigned flags;
    uint64_t stack_bytes, allocated;
} mock_gpu;

extern mock_gpu mock;

uint64_t mock_own_bytes(void);
uint64_t mock_free_bytes(void);

#endif
