/* The back ends' common checks, at each level that this processor has. An argument such as "*replies" picks
 * tests by name. */
#include "support/runner.h"
#include "support/testing.h"

static runner_cpu cpu = {.threads = 2};

static const suite_target *target(void) {
    static suite_target current;
    if (cpu.level > mr_cpu_detect())
        skip_because("this processor lacks the instruction set");
    current = runner_cpu_target(&cpu);
    return &current;
}

/* Sanitizers make passes ten times slower, so they get the long prompt once and few replies. */
#ifdef __SANITIZE_ADDRESS__
enum { SANITIZED = true };
#else
enum { SANITIZED = false };
#endif

/* The reference decodes every weight again for each pass, which makes small ones slow. */
static bool small_passes_are_slow(void) {
    return SANITIZED || cpu.level == MR_CPU_REFERENCE;
}

static bool is_slowest(void) {
    return SANITIZED && cpu.level == MR_CPU_REFERENCE;
}

static void test_golden_layers(void **state) {
    (void)state;
    suite_golden_layers(target());
}

static void test_layers(void **state) {
    (void)state;
    suite_layers(target(), SUITE_PICO, 1);
    suite_layers(target(), SUITE_PICO, 101);
}

static void test_logits(void **state) {
    (void)state;
    suite_logits(target(), SUITE_PICO, small_passes_are_slow() ? "short" : NULL, 1);
    suite_logits(target(), SUITE_PICO, small_passes_are_slow() ? "short" : NULL, 3);
    suite_logits(target(), SUITE_PICO, SANITIZED ? "short" : NULL, 8);
    suite_logits(target(), SUITE_PICO, is_slowest() ? "short" : NULL, 64);
    suite_logits(target(), SUITE_PICO, SANITIZED ? "short" : NULL, SUITE_ALL_ROWS);
}

static void test_bf16_logits(void **state) {
    (void)state;
    suite_logits(target(), SUITE_PICO_BF16, SANITIZED ? "short" : NULL, 64);
}

static void test_replies(void **state) {
    (void)state;
    suite_replies(target(), SUITE_PICO, small_passes_are_slow() ? suite_short_chats : NULL);
}

static void test_bf16_replies(void **state) {
    (void)state;
    suite_replies(target(), SUITE_PICO_BF16, small_passes_are_slow() ? suite_short_chats : NULL);
}

static void test_random_models(void **state) {
    (void)state;
    for (suite_model model = SUITE_RANDOM_A; model <= SUITE_RANDOM_C; model++) {
        suite_layers(target(), model, 13);
        suite_logits(target(), model, NULL, 7);
        if (is_slowest())
            continue;
        suite_logits(target(), model, NULL, SUITE_ALL_ROWS);
        suite_two_sequences(target(), model);
    }
}

static void test_decode_rows(void **state) {
    (void)state;
    suite_decode_rows(target(), SUITE_PICO, 0, 19);
    if (!is_slowest())
        suite_decode_rows(target(), SUITE_PICO, 250, 24); /* into a second page, and into selection */
}

static void test_two_sequences(void **state) {
    (void)state;
    suite_two_sequences(target(), SUITE_PICO);
}

static void test_state_reuse(void **state) {
    (void)state;
    suite_state_reuse(target(), SUITE_PICO);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_golden_layers), cmocka_unit_test(test_layers),
        cmocka_unit_test(test_logits),        cmocka_unit_test(test_bf16_logits),
        cmocka_unit_test(test_replies),       cmocka_unit_test(test_bf16_replies),
        cmocka_unit_test(test_random_models), cmocka_unit_test(test_decode_rows),
        cmocka_unit_test(test_two_sequences), cmocka_unit_test(test_state_reuse),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    int failures = 0;
    for (cpu.level = MR_CPU_REFERENCE; cpu.level <= MR_CPU_AVX512; cpu.level++) {
        print_message("%s kernels\n", mr_cpu_level_name(cpu.level));
        failures += cmocka_run_group_tests_name(mr_cpu_level_name(cpu.level), tests, NULL, NULL);
    }
    return failures != 0;
}
