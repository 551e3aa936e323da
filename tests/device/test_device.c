/* What device.h promises, on the simulator and on a GPU. */
#include "base/numbers.h"
#include "base/os.h"
#include "device/harness.h"
#include "device/kernel_images.h"

#include <pthread.h>
#include <string.h>

enum { WORDS = 3 * 2 * 2 * PROBE_THREADS };
static const mr_grid GRID = {3, 2, 2};

static void count_up(uint32_t *words) {
    for (uint32_t i = 0; i < WORDS; i++)
        words[i] = 7 * i;
}

static void assert_counted(const uint32_t *words, uint32_t plus) {
    for (uint32_t i = 0; i < WORDS; i++)
        assert_int_equal(words[i], 7 * i + plus);
}

static void add(const harness *gpu, mr_stream *stream, mr_address in, mr_address out, uint32_t number) {
    probe_arguments arguments = {in, out, number};
    mr_stream_launch(stream, mr_device_kernel(gpu->device, "probe_add"), GRID, PROBE_THREADS, 0, &arguments,
                     sizeof arguments);
}

/* Holds the harness's stream until `answer`, or for `milliseconds`. */
static void ask(const harness *gpu, uint32_t milliseconds) {
    probe_arguments arguments = {gpu->mailbox_address, gpu->out + BUFFER_BYTES / 2, milliseconds};
    mr_stream_launch(gpu->stream, mr_device_kernel(gpu->device, "probe_ask"), (mr_grid){1, 1, 1}, 32, 0,
                     &arguments, sizeof arguments);
}

static void answer(const harness *gpu) {
    __atomic_store_n(&gpu->mailbox->answer, 1, __ATOMIC_RELEASE);
}

static void describes_itself(void **state) {
    const harness *gpu = *state;
    const mr_device_info *info = mr_device_describe(gpu->device);
    print_message("%s: %.0f MiB, %.0f free, context %.0f\n", info->name, (double)info->vram_total / MR_MIB,
                  (double)info->vram_free / MR_MIB, (double)info->vram_context / MR_MIB);
    assert_in_range(info->vram_free, 1, info->vram_total);
    assert_in_range(info->vram_context, 1, info->vram_free);
    assert_in_range(info->shared_bytes, 64 << 10, 99 << 10);

    mr_device_info probed;
    assert_int_equal(mr_device_probe(0, &probed, NULL), MORAINE_OK);
    assert_string_equal(probed.name, info->name);
    assert_true(probed.vram_context >= info->vram_context);
    assert_int_equal(mr_device_probe(999, &probed, NULL), MORAINE_ERROR_DEVICE);
}

static void counts_vram_and_survives_running_out(void **state) {
    const harness *gpu = *state;
    uint64_t before = mr_device_vram_used(gpu->device);
    mr_address address = 1;
    moraine_error error;
    assert_int_equal(mr_device_alloc(gpu->device, 4096 * MR_GIB, "a whale", &address, &error),
                     MORAINE_ERROR_MEMORY);
    assert_non_null(strstr(error.message, "a whale"));
    assert_int_equal(address, 0);

    assert_int_equal(mr_device_alloc(gpu->device, 16 * MR_MIB, "a slab", &address, NULL), MORAINE_OK);
    assert_in_range(mr_device_vram_used(gpu->device) - before, 16 * MR_MIB, 20 * MR_MIB);
    mr_device_free(gpu->device, address);
    mr_device_free(gpu->device, 0);
    mr_device_free_host(gpu->device, NULL);
    assert_int_equal(mr_device_check(gpu->device, NULL), MORAINE_OK);
}

static void copies_and_launches_in_order(void **state) {
    const harness *gpu = *state;
    uint32_t words[WORDS + 1];
    count_up(words);
    mr_stream_upload(gpu->stream, gpu->out, words, sizeof words);
    memset(words, 1, sizeof words); /* the upload has read it */
    mr_stream_copy(gpu->stream, gpu->in, gpu->out, sizeof words);
    mr_stream_zero(gpu->stream, gpu->out, sizeof words);
    add(gpu, gpu->stream, gpu->in, gpu->out, 5);
    harness_read(gpu, words, sizeof words);
    assert_counted(words, 5);
    assert_int_equal(words[WORDS], 0);
    assert_ptr_equal(mr_device_kernel(gpu->device, "probe_add"), mr_device_kernel(gpu->device, "probe_add"));
}

static void reads_pinned_memory_when_it_gets_there(void **state) {
    const harness *gpu = *state;
    uint32_t *words = mr_pages_alloc(2 * MR_MIB);
    mr_address address = 0;
    assert_int_equal(mr_device_pin(gpu->device, words, 2 * MR_MIB, &address, NULL), MORAINE_OK);
    mr_address again = 0;
    assert_int_equal(mr_device_pin(gpu->device, words, 2 * MR_MIB, &again, NULL), MORAINE_ERROR_MEMORY);

    ask(gpu, 10000);
    mr_stream_upload(gpu->stream, gpu->in, words, WORDS * sizeof *words);
    add(gpu, gpu->stream, gpu->in, address, 1);
    count_up(words);
    answer(gpu);
    mr_stream_sync(gpu->stream);
    assert_counted(words, 1);
    mr_device_unpin(gpu->device, words);
    mr_pages_free(words, 2 * MR_MIB);
    assert_int_equal(mr_device_check(gpu->device, NULL), MORAINE_OK);
}

static void streams_wait_only_when_told(void **state) {
    const harness *gpu = *state;
    mr_stream *other = mr_stream_new(gpu->device);
    mr_event *added = mr_event_new(gpu->device, false);
    assert_true(mr_event_done(added));
    mr_stream_wait(other, added);

    uint32_t words[WORDS];
    count_up(words);
    mr_stream_upload(gpu->stream, gpu->in, words, sizeof words);
    ask(gpu, 10000);
    add(gpu, gpu->stream, gpu->in, gpu->in, 1);
    mr_event_record(added, gpu->stream);
    mr_stream_sync(other);
    assert_false(mr_event_done(added));

    mr_stream_wait(other, added);
    add(gpu, other, gpu->in, gpu->out, 2);
    assert_false(mr_stream_done(other));
    answer(gpu);
    while (!mr_stream_done(other))
        mr_spin_pause();
    assert_true(mr_event_done(added));
    harness_read(gpu, words, sizeof words);
    assert_counted(words, 3);
}

static void events_time_a_wait_that_gives_up(void **state) {
    const harness *gpu = *state;
    mr_event *from = mr_event_new(gpu->device, true), *to = mr_event_new(gpu->device, true);
    double start = mr_seconds();
    mr_event_record(from, gpu->stream);
    ask(gpu, 20);
    mr_event_record(to, gpu->stream);
    mr_event_sync(to);
    double seconds = mr_event_seconds(from, to);
    assert_true(seconds > 0.019 && seconds < mr_seconds() - start + 0.001);
}

static void graphs_replay_and_talk_to_the_host(void **state) {
    const harness *gpu = *state;
    uint32_t words[WORDS];
    count_up(words);
    mr_stream_upload(gpu->stream, gpu->out, words, sizeof words);
    mr_stream_capture_begin(gpu->stream);
    ask(gpu, 10000);
    mr_stream_copy(gpu->stream, gpu->in, gpu->out, sizeof words);
    add(gpu, gpu->stream, gpu->in, gpu->out, 1);
    mr_graph *graph = mr_stream_capture_end(gpu->stream);

    for (uint32_t pass = 1; pass <= 3; pass++) {
        *gpu->mailbox = (probe_mailbox){0};
        mr_stream_launch_graph(gpu->stream, graph);
        while (!__atomic_load_n(&gpu->mailbox->question, __ATOMIC_ACQUIRE))
            assert_false(mr_stream_done(gpu->stream));
        gpu->mailbox->reply[3] = (float)pass;
        answer(gpu);
        float reply[4];
        mr_stream_download(gpu->stream, reply, gpu->out + BUFFER_BYTES / 2, sizeof reply);
        assert_true(reply[3] == (float)pass);
        harness_read(gpu, words, sizeof words);
        assert_counted(words, pass);
    }
}

static void *add_nine(void *state) {
    const harness *gpu = state;
    mr_device_bind(gpu->device);
    add(gpu, gpu->stream, gpu->in, gpu->out, 9);
    return NULL;
}

static void works_from_a_bound_thread(void **state) {
    const harness *gpu = *state;
    uint32_t words[WORDS];
    count_up(words);
    mr_stream_upload(gpu->stream, gpu->in, words, sizeof words);
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, add_nine, *state), 0);
    pthread_join(thread, NULL);
    harness_read(gpu, words, sizeof words);
    assert_counted(words, 9);
}

static void keeps_the_first_failure_and_skips_the_rest(void **state) {
    const harness *gpu = *state;
    mr_stream_capture_begin(gpu->stream);
    harness_launch(gpu, "no_such_kernel", GRID, PROBE_THREADS, 0, 0);
    mr_stream_launch_graph(gpu->stream, mr_stream_capture_end(gpu->stream));
    harness_launch(gpu, "nor_this_one", GRID, PROBE_THREADS, 0, 0);
    ask(gpu, 1);

    mr_stream *stream = mr_stream_new(gpu->device);
    mr_event *event = mr_event_new(gpu->device, true);
    mr_event_record(event, stream);
    mr_stream_wait(gpu->stream, event);
    mr_event_sync(event);
    mr_stream_sync(stream);
    assert_true(mr_event_done(event) && mr_stream_done(stream));
    mr_address address = 0;
    assert_int_equal(mr_device_alloc(gpu->device, 1, "a byte", &address, NULL), MORAINE_ERROR_DEVICE);
    harness_assert_failure(gpu, "no_such_kernel");
    assert_int_equal(gpu->mailbox->question, 0);
}

static void names_a_kernel_that_cannot_launch(void **state) {
    const harness *gpu = *state;
    harness_launch(gpu, "probe_add", GRID, PROBE_THREADS, mr_device_describe(gpu->device)->shared_bytes + 16,
                   0);
    harness_assert_failure(gpu, "launching kernel probe_add");
}

static void embedded_images_unpack(void **state) {
    (void)state;
    if (!mr_images->target)
        skip_because("the build has no GPU target");
    for (const mr_image *image = mr_images; image->target; image++) {
        char *code = NULL;
        assert_ok(mr_image_unpack(image, &code, &error));
        assert_non_null(strstr(code, image->ptx ? ".entry probe_add(" : "\177ELF"));
        size_t kernels = 0;
        for (; image->kernels[kernels]; kernels++)
            assert_memory_equal(image->kernels[kernels], "probe_", strlen("probe_"));
        assert_int_equal(kernels, 7);
        assert_non_null(strstr(moraine_gpu_targets(), image->target));
        free(code);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        HARNESSED(describes_itself),
        HARNESSED(counts_vram_and_survives_running_out),
        HARNESSED(copies_and_launches_in_order),
        HARNESSED(reads_pinned_memory_when_it_gets_there),
        HARNESSED(streams_wait_only_when_told),
        HARNESSED(events_time_a_wait_that_gives_up),
        HARNESSED(graphs_replay_and_talk_to_the_host),
        HARNESSED(works_from_a_bound_thread),
        HARNESSED(keeps_the_first_failure_and_skips_the_rest),
        HARNESSED(names_a_kernel_that_cannot_launch),
    };
    const struct CMUnitTest images[] = {cmocka_unit_test(embedded_images_unpack)};
    int failed = cmocka_run_group_tests(images, NULL, NULL);
    mr_sim_install(&(mr_sim_config){.vram_context = 100 * MR_MIB});
    failed += cmocka_run_group_tests_name("simulator", tests, NULL, NULL);
    return failed + harness_run_on_gpu(tests, MR_COUNT(tests));
}
