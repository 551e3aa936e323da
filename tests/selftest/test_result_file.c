/* The files that keep the self-test's verdicts. */
#include "base/os.h"
#include "base/path.h"
#include "selftest/result_file.h"
#include "support/contains.h"
#include "support/scratch.h"

#define KEY 0x0123456789abcdef
#define NAME "selftests/0123456789abcdef"
enum { FILE_BYTES = 272, VERSION_AT = 8 };

/* As the stored fixture has it, with the name that this check had then. */
static const mr_verdict SAMPLE = {MR_USABLE, 0, MR_PORTABLE_PREFILL | MR_EAGER_MODE,
                                  "the check \"doorbell\""};

static void assert_finds_sample(const char *home) {
    const mr_verdict found = mr_verdict_load(home, KEY);
    assert_memory_equal(&found, &SAMPLE, sizeof SAMPLE);
    assert_int_equal(mr_verdict_load(home, KEY + 1).outcome, MR_UNTESTED);
}

static void version_1_opens(void **state) {
    (void)state;
    assert_finds_sample(MR_SOURCE_DIR "/tests/selftest/version1");
}

static void without_a_directory(void **state) {
    (void)state;
    assert_int_equal(mr_verdict_load(NULL, KEY).outcome, MR_UNTESTED);
    assert_ok(mr_verdict_save(NULL, KEY, &SAMPLE, &error));
    assert_ok(mr_verdict_save(NULL, KEY + 2, &(mr_verdict){.outcome = MR_UNUSABLE}, &error));
    assert_finds_sample(NULL);
}

static void damage_means_another_test(void **state) {
    (void)state;
    const mr_path home = mr_path_of("%s", scratch_path(""));
    assert_ok(mr_verdict_save(home.text, KEY, &SAMPLE, &error));
    assert_finds_sample(home.text);
    uint8_t bytes[FILE_BYTES];
    mr_file file;
    assert_ok(mr_file_open(&file, scratch_path(NAME), &error));
    assert_int_equal(file.size, FILE_BYTES);
    memcpy(bytes, file.data, sizeof bytes);
    mr_file_close(&file);

    for (size_t at = 0; at < FILE_BYTES; at++) {
        scratch_write(NAME, bytes, at);
        assert_int_equal(mr_verdict_load(home.text, KEY).outcome, MR_UNTESTED);
        bytes[at] ^= 1;
        scratch_write(NAME, bytes, FILE_BYTES);
        assert_int_equal(mr_verdict_load(home.text, KEY).outcome, MR_UNTESTED);
        bytes[at] ^= 1;
    }
    assert_ok(mr_verdict_save(home.text, KEY, &SAMPLE, &error));
    assert_finds_sample(home.text);

    bytes[VERSION_AT]++;
    scratch_write(NAME, bytes, FILE_BYTES);
    moraine_error refusal;
    assert_int_equal(mr_verdict_save(home.text, KEY, &SAMPLE, &refusal), MORAINE_ERROR_UNSUPPORTED);
    assert_contains(refusal.message, "is of version 2");
}

static void the_key_follows_gpu_driver_and_kernels(void **state) {
    (void)state;
    const mr_device_info gpus[] = {
        {.name = ""},     {.name = "a"},         {.bus_id = "a"}, {.driver = "a"}, {.driver_release = "a"},
        {.library = "a"}, {.kernels_digest = 1},
    };
    for (size_t i = 0; i < sizeof gpus / sizeof *gpus; i++)
        for (size_t j = 0; j < i; j++)
            assert_true(mr_verdict_key(&gpus[i]) != mr_verdict_key(&gpus[j]));
    assert_true(mr_verdict_key(&(mr_device_info){.vram_free = 1}) == mr_verdict_key(&gpus[0]));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(version_1_opens),
        cmocka_unit_test(without_a_directory),
        cmocka_unit_test_setup_teardown(damage_means_another_test, scratch_create, scratch_remove),
        cmocka_unit_test(the_key_follows_gpu_driver_and_kernels),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
