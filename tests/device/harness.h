/* A device with a stream and two buffers, on the simulator or on a GPU. */
#ifndef MR_TESTS_DEVICE_HARNESS_H
#define MR_TESTS_DEVICE_HARNESS_H

#include "device/device.h"
#include "device/probes.h"
#include "sim/sim.h"
#include "support/testing.h"

enum { BUFFER_BYTES = 1 << 16 };

typedef struct harness {
    mr_device *device;
    mr_stream *stream;
    mr_address in, out; /* BUFFER_BYTES each */
    probe_mailbox *mailbox;
    mr_address mailbox_address;
} harness;

/* Opens whichever GPU is selected. The first of a pair of cmocka fixtures. */
int harness_open(void **state);
int harness_close(void **state);
#define HARNESSED(test) cmocka_unit_test_setup_teardown(test, harness_open, harness_close)

/* Runs a group on the machine's own GPU, or reports it as skipped. */
int harness_run_on_gpu(const struct CMUnitTest *tests, size_t count);

/* Launches a kernel on `in` and `out`. */
void harness_launch(const harness *gpu, const char *kernel, mr_grid grid, uint32_t threads,
                    uint32_t shared_bytes, uint32_t number);
/* Downloads the start of `out`, and asserts that the device has not failed. */
void harness_read(const harness *gpu, void *to, size_t bytes);
/* Waits, and asserts that the device has failed with a message that holds `text`. */
void harness_assert_failure(const harness *gpu, const char *text);

#endif
