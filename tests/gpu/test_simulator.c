/* The simulator exposes the mistakes that it claims to, and fails when told to. */
#include "base/numbers.h"
#include "device/harness.h"

#include <pthread.h>

static const mr_grid ONE = {1, 1, 1};
static const uint32_t GARBAGE = 0xffffffff;

static harness *simulate(mr_sim_config config) {
    mr_sim_install(&config);
    void *state = NULL;
    harness_open(&state);
    return state;
}

static void finish(void *state) {
    harness_close(&state);
    assert_int_equal(mr_sim_count().vram_bytes + mr_sim_count().pinned_bytes, 0);
}

static void make_mistake(const harness *gpu, enum probe_mistake mistake) {
    mr_stream_zero(gpu->stream, gpu->in, BUFFER_BYTES);
    harness_launch(gpu, "probe_mistake", (mr_grid){2, 1, 1}, PROBE_THREADS, PROBE_THREADS * 16, mistake);
}

static void reports_a_kernels_mistakes(void **state) {
    (void)state;
    static const char *const messages[] = {
        [PROBE_DIVERGENT_BARRIER] =
            "kernel probe_mistake, a warp is deadlocked: thread 32 is at sync_threads",
        [PROBE_DIVERGENT_SHUFFLES] = "but thread 1 is at a shuffle on line",
        [PROBE_MISALIGNED_COPY] = "copy_async with a misaligned address",
        [PROBE_COPY_PAST_SHARED] = "thread 63 calls copy_async with a destination outside shared memory",
        [PROBE_MISALIGNED_MATRIX] = "loads a matrix that is misaligned",
    };
    for (uint32_t mistake = 0; mistake < MR_COUNT(messages); mistake++) {
        harness *gpu = simulate((mr_sim_config){0});
        make_mistake(gpu, mistake);
        harness_assert_failure(gpu, messages[mistake]);
        finish(gpu);
    }
}

static void races_and_fresh_memory_give_garbage(void **state) {
    (void)state;
    harness *gpu = simulate((mr_sim_config){0});
    uint32_t out[2][PROBE_THREADS];
    harness_read(gpu, out, sizeof out);
    assert_int_equal(out[1][1], GARBAGE);

    make_mistake(gpu, PROBE_MISSING_BARRIER);
    harness_read(gpu, out, sizeof out);
    assert_int_equal(out[0][1] | out[0][40], 0);
    assert_int_equal(out[1][1] & out[1][40], GARBAGE);

    make_mistake(gpu, PROBE_MISSING_WAIT);
    harness_read(gpu, out, sizeof out);
    assert_int_equal(out[0][1], GARBAGE);
    finish(gpu);
}

static void wrong_threads(const harness *gpu) {
    harness_launch(gpu, "probe_add", ONE, 32, 0, 0);
}

static void wrong_arguments(const harness *gpu) {
    mr_stream_launch(gpu->stream, mr_device_kernel(gpu->device, "probe_add"), ONE, PROBE_THREADS, 0, &gpu->in,
                     sizeof gpu->in);
}

static void empty_grid(const harness *gpu) {
    harness_launch(gpu, "probe_add", (mr_grid){0, 1, 1}, PROBE_THREADS, 0, 0);
}

static void copy_past_the_end(const harness *gpu) {
    mr_stream_copy(gpu->stream, gpu->out + 1, gpu->in, BUFFER_BYTES);
}

static void capture_pageable_copy(const harness *gpu) {
    mr_stream_capture_begin(gpu->stream);
    mr_stream_upload(gpu->stream, gpu->in, &ONE, sizeof ONE);
    mr_stream_capture_end(gpu->stream);
}

static void allocate_while_capturing(const harness *gpu) {
    mr_address address = 0;
    mr_stream_capture_begin(gpu->stream);
    mr_device_alloc(gpu->device, 1, "a byte", &address, NULL);
    mr_stream_capture_end(gpu->stream);
}

static void *zero_input(void *state) {
    const harness *gpu = state;
    mr_stream_zero(gpu->stream, gpu->in, 1);
    return NULL;
}

static void unbound_thread(const harness *gpu) {
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, zero_input, (void *)gpu), 0);
    pthread_join(thread, NULL);
}

static void refuses_the_hosts_mistakes(void **state) {
    (void)state;
    static const struct {
        void (*make)(const harness *gpu);
        const char *message;
    } mistakes[] = {
        {wrong_threads, "32 threads a block, and is written for 64"},
        {wrong_arguments, "8 bytes of arguments"},
        {empty_grid, "0 x 1 x 1"},
        {copy_past_the_end, "65536 bytes where the allocation has 65535 left"},
        {capture_pageable_copy, "only pinned RAM"},
        {allocate_while_capturing, "while the thread captures"},
        {unbound_thread, "mr_device_bind"},
    };
    for (size_t i = 0; i < MR_COUNT(mistakes); i++) {
        harness *gpu = simulate((mr_sim_config){0});
        mistakes[i].make(gpu);
        harness_assert_failure(gpu, mistakes[i].message);
        finish(gpu);
    }
}

static void memory_fails_on_request(void **state) {
    (void)state;
    harness *gpu = simulate((mr_sim_config){.vram = MR_MIB, .vram_context = MR_MIB / 2, .refuse_pins = true});
    uint64_t room = MR_MIB / 2 - 2 * (uint64_t)BUFFER_BYTES;
    mr_address address = 0, other = 0;
    void *host = NULL;
    assert_int_equal(mr_device_alloc(gpu->device, room + 1, "more", &address, NULL), MORAINE_ERROR_MEMORY);
    assert_int_equal(mr_device_pin(gpu->device, &room, sizeof room, &other, NULL), MORAINE_ERROR_MEMORY);
    mr_sim_fail_allocation(2);
    assert_int_equal(mr_device_alloc(gpu->device, room, "the rest", &address, NULL), MORAINE_OK);
    assert_int_equal(mr_device_alloc_host(gpu->device, 1, "a byte", &host, &other, NULL),
                     MORAINE_ERROR_MEMORY);
    mr_device_free(gpu->device, address);
    assert_int_equal(mr_device_check(gpu->device, NULL), MORAINE_OK);
    assert_int_equal(mr_sim_count().vram_peak, MR_MIB);
    finish(gpu);
}

static void counts_launches_and_fails_one_on_request(void **state) {
    (void)state;
    harness *gpu = simulate((mr_sim_config){0});
    mr_stream_capture_begin(gpu->stream);
    for (int i = 0; i < 3; i++)
        harness_launch(gpu, "probe_add", ONE, PROBE_THREADS, 0, 0);
    mr_graph *graph = mr_stream_capture_end(gpu->stream);
    mr_sim_fail_launch(6);
    harness_launch(gpu, "probe_add", ONE, PROBE_THREADS, 0, 0);
    mr_stream_launch_graph(gpu->stream, graph);
    mr_stream_launch_graph(gpu->stream, graph);
    harness_assert_failure(gpu, "injected fault in kernel probe_add");

    mr_sim_counts counts = mr_sim_count();
    assert_int_equal(counts.launches, 1);
    assert_int_equal(counts.replays, 2);
    assert_int_equal(counts.kernels_run, 6);
    finish(gpu);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reports_a_kernels_mistakes),
        cmocka_unit_test(races_and_fresh_memory_give_garbage),
        cmocka_unit_test(refuses_the_hosts_mistakes),
        cmocka_unit_test(memory_fails_on_request),
        cmocka_unit_test(counts_launches_and_fails_one_on_request),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
