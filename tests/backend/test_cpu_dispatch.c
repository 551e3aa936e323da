/* A pass with the best kernels that the processor has, short enough for an emulator. An argument names the
 * level that must be found. */
#include "support/runner.h"
#include "support/testing.h"

static const char *expected_level;

static void test_best_level_runs(void **state) {
    (void)state;
    runner_cpu cpu = {.level = mr_cpu_detect(), .threads = 2};
    if (expected_level)
        assert_string_equal(mr_cpu_level_name(cpu.level), expected_level);
    suite_target target = runner_cpu_target(&cpu);
    suite_logits(&target, SUITE_PICO, "five", 4);
}

static void test_avx512_can_be_refused(void **state) {
    (void)state;
    assert_int_equal(setenv("MORAINE_NO_AVX512", "", 1), 0);
    if (mr_cpu_detect() < MR_CPU_AVX512)
        skip_because("this processor lacks AVX-512");
    assert_int_equal(setenv("MORAINE_NO_AVX512", "1", 1), 0);
    assert_int_equal(mr_cpu_detect(), MR_CPU_AVX2);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_best_level_runs),
                                       cmocka_unit_test(test_avx512_can_be_refused)};
    expected_level = argc > 1 ? argv[1] : NULL;
    return cmocka_run_group_tests(tests, NULL, NULL);
}
