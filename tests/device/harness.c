#include "device/harness.h"

#include <string.h>

int harness_open(void **state) {
    harness made = {0};
    assert_ok(mr_device_open(0, &made.device, &error));
    made.stream = mr_stream_new(made.device);
    assert_ok(mr_device_alloc(made.device, BUFFER_BYTES, "the input", &made.in, &error));
    assert_ok(mr_device_alloc(made.device, BUFFER_BYTES, "the output", &made.out, &error));
    void *mailbox = NULL;
    assert_ok(mr_device_alloc_host(made.device, sizeof *made.mailbox, "the mailbox", &mailbox,
                                   &made.mailbox_address, &error));
    made.mailbox = mailbox;
    *state = memcpy(allocate(1, sizeof made), &made, sizeof made);
    return 0;
}

int harness_close(void **state) {
    harness *gpu = *state;
    mr_device_free(gpu->device, gpu->in);
    mr_device_free(gpu->device, gpu->out);
    mr_device_free_host(gpu->device, gpu->mailbox);
    mr_device_close(gpu->device);
    free(gpu);
    return 0;
}

static void needs_a_gpu(void **state) {
    skip_because(((const moraine_error *)*state)->message);
}

int harness_run_on_gpu(const struct CMUnitTest *tests, size_t count) {
    mr_sim_remove();
    mr_device_info info;
    moraine_error error;
    if (mr_device_probe(0, &info, &error) == MORAINE_OK)
        return _cmocka_run_group_tests("GPU", tests, count, NULL, NULL);
    const struct CMUnitTest skipped[] = {cmocka_unit_test_prestate(needs_a_gpu, &error)};
    return cmocka_run_group_tests_name("GPU", skipped, NULL, NULL);
}

void harness_launch(const harness *gpu, const char *kernel, mr_grid grid, uint32_t threads,
                    uint32_t shared_bytes, uint32_t number) {
    probe_arguments arguments = {gpu->in, gpu->out, number};
    mr_stream_launch(gpu->stream, mr_device_kernel(gpu->device, kernel), grid, threads, shared_bytes,
                     &arguments, sizeof arguments);
}

void harness_read(const harness *gpu, void *to, size_t bytes) {
    mr_stream_download(gpu->stream, to, gpu->out, bytes);
    assert_ok(mr_device_check(gpu->device, &error));
}

void harness_assert_failure(const harness *gpu, const char *text) {
    mr_stream_sync(gpu->stream);
    moraine_error error;
    assert_int_equal(mr_device_check(gpu->device, &error), MORAINE_ERROR_DEVICE);
    if (!strstr(error.message, text))
        fail_msg("\"%s\" is not in \"%s\"", text, error.message);
}
