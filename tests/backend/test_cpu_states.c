/* The back ends' common checks of speculative rows, saved states, drafts and long contexts. An argument such
 * as
 * "*drafts" picks tests by name. */
#include "support/runner.h"
#include "support/testing.h"

#ifdef __SANITIZE_ADDRESS__
enum { SANITIZED = true };
#else
enum { SANITIZED = false };
#endif

enum { NEAR_PAGE_END = 250 };

static const char *const short_chats[] = {"hello", "repeat", NULL};

static const suite_target *target(mr_cpu_level level, moraine_kv kv) {
    static runner_cpu cpu;
    static suite_target current;
    cpu = (runner_cpu){.level = level, .threads = 2, .kv = kv};
    current = runner_cpu_target(&cpu);
    return &current;
}

static const suite_target *reference(void) {
    return target(MR_CPU_REFERENCE, MORAINE_KV_F16);
}

static const suite_target *fast(moraine_kv kv) {
    return target(mr_cpu_detect(), kv);
}

static void test_speculative_rows(void **state) {
    (void)state;
    suite_speculative_rows(reference(), SUITE_RANDOM_B | SUITE_MTP, 1, 20, 1);
    suite_speculative_rows(fast(MORAINE_KV_F16), SUITE_RANDOM_B, 2, 30, 2);
    suite_speculative_rows(fast(MORAINE_KV_F16), SUITE_RANDOM_A | SUITE_MTP, 30, SANITIZED ? 10 : 24, 3);
    for (uint32_t seed = 0; seed < (SANITIZED ? 2 : 4); seed++)
        suite_speculative_rows(fast(seed % 2 ? MORAINE_KV_INT8 : MORAINE_KV_F16), SUITE_RANDOM_B | SUITE_MTP,
                               NEAR_PAGE_END - seed, 40, seed);
}

static void test_checkpoints(void **state) {
    (void)state;
    suite_checkpoints(target(MR_CPU_REFERENCE, MORAINE_KV_INT8), SUITE_RANDOM_B | SUITE_MTP, 14);
    suite_checkpoints(fast(MORAINE_KV_F16), SUITE_PICO, 2);
    /* Each place in a block, and both sides of a page's end. */
    for (uint32_t context = NEAR_PAGE_END + 1; context < NEAR_PAGE_END + (SANITIZED ? 2 : 5); context++)
        suite_checkpoints(fast(context % 2 ? MORAINE_KV_INT8 : MORAINE_KV_F16), SUITE_RANDOM_B | SUITE_MTP,
                          context);
    suite_held_rows(reference(), SUITE_RANDOM_B | SUITE_MTP, 2, MR_DECODE_ROWS - 1);
    suite_held_rows(fast(MORAINE_KV_F16), SUITE_RANDOM_B | SUITE_MTP, MR_PAGE_TOKENS - 2, 4);
}

static void test_poison(void **state) {
    (void)state;
    suite_poison(reference(), SUITE_RANDOM_B | SUITE_MTP, 20);
    suite_poison(fast(MORAINE_KV_F16), SUITE_RANDOM_A | SUITE_MTP, 40);
    suite_poison(fast(MORAINE_KV_INT8), SUITE_RANDOM_B, 20);
}

static void test_golden_drafts(void **state) {
    (void)state;
    const suite_model models[] = {SUITE_PICO | SUITE_MTP, SUITE_PICO_BF16 | SUITE_MTP,
                                  SUITE_PICO_BF16 | SUITE_STANDALONE_MTP};
    for (size_t i = 0; i < MR_COUNT(models); i++) {
        suite_golden_mtp(reference(), models[i], SANITIZED ? "five" : NULL);
        suite_golden_mtp(fast(MORAINE_KV_F16), models[i], SANITIZED ? "five" : NULL);
    }
}

static void test_drafts(void **state) {
    (void)state;
    suite_mtp(fast(MORAINE_KV_F16), SUITE_RANDOM_A | SUITE_MTP, 13);
    suite_mtp(fast(MORAINE_KV_INT8), SUITE_RANDOM_B | SUITE_MTP, 21);
    suite_logits(fast(MORAINE_KV_F16), SUITE_PICO | SUITE_MTP, "short", 7);
}

static void test_speculation(void **state) {
    (void)state;
    suite_speculation(fast(MORAINE_KV_F16), SUITE_PICO | SUITE_MTP, SANITIZED ? short_chats : NULL);
    suite_speculation(reference(), SUITE_PICO | SUITE_MTP, short_chats);
    suite_speculation(fast(MORAINE_KV_INT8), SUITE_PICO | SUITE_MTP, short_chats);
}

static void test_bf16_speculation(void **state) {
    (void)state;
    suite_speculation(reference(), SUITE_PICO_BF16 | SUITE_MTP, SANITIZED ? short_chats : NULL);
    suite_speculation(fast(MORAINE_KV_F16), SUITE_PICO_BF16 | SUITE_MTP, SANITIZED ? short_chats : NULL);
}

static void test_int8(void **state) {
    (void)state;
    suite_logits(target(MR_CPU_REFERENCE, MORAINE_KV_INT8), SUITE_PICO, "short", SUITE_ALL_ROWS);
    suite_logits(fast(MORAINE_KV_INT8), SUITE_PICO, SANITIZED ? "short" : NULL, 64);
    suite_logits(fast(MORAINE_KV_INT8), SUITE_RANDOM_A, NULL, 7);
}

static void test_recall(void **state) {
    (void)state;
    uint32_t distance = SANITIZED || mr_cpu_detect() == MR_CPU_REFERENCE ? 300 : 15000;
    suite_recall(fast(MORAINE_KV_F16), distance);
    suite_recall(fast(MORAINE_KV_INT8), distance);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_speculative_rows), cmocka_unit_test(test_checkpoints),
        cmocka_unit_test(test_poison),           cmocka_unit_test(test_golden_drafts),
        cmocka_unit_test(test_drafts),           cmocka_unit_test(test_speculation),
        cmocka_unit_test(test_bf16_speculation), cmocka_unit_test(test_int8),
        cmocka_unit_test(test_recall),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
