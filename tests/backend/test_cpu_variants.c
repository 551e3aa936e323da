/* The Qwen3.5 family, 4-bit floats, YaRN and control vectors, on the reference and on this processor's best
 * kernels. */
#include "support/runner.h"
#include "support/testing.h"

static void qwen35_family(void **state) {
    const suite_target target = runner_cpu_target(*state);
    suite_qwen35(&target, SUITE_RANDOM_D);
    suite_qwen35(&target, SUITE_RANDOM_E);
}

static void four_bit_floats(void **state) {
    const suite_target target = runner_cpu_target(*state);
    suite_logits(&target, SUITE_RANDOM_F, NULL, 1);
    suite_logits(&target, SUITE_RANDOM_F, NULL, SUITE_ALL_ROWS);
}

static void yarn(void **state) {
    const suite_target target = runner_cpu_target(*state);
    suite_logits(&target, SUITE_RANDOM_G, NULL, 7);
}

static void steering(void **state) {
    const suite_target target = runner_cpu_target(*state);
    suite_control_vectors(&target);
}

int main(void) {
    runner_cpu reference = {.level = MR_CPU_REFERENCE, .threads = 1},
               fast = {.level = mr_cpu_detect(), .threads = 2};
    const struct CMUnitTest tests[] = {
        {"qwen35_family/reference", qwen35_family, NULL, NULL, &reference},
        {"qwen35_family/fast", qwen35_family, NULL, NULL, &fast},
        {"four_bit_floats/reference", four_bit_floats, NULL, NULL, &reference},
        {"four_bit_floats/fast", four_bit_floats, NULL, NULL, &fast},
        {"yarn/reference", yarn, NULL, NULL, &reference},
        {"steering/reference", steering, NULL, NULL, &reference},
        {"steering/fast", steering, NULL, NULL, &fast},
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
