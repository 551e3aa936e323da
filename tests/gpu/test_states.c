/* Speculative rows, saved states, drafts and the KV modes on the simulated GPU, briefly. test_full.c has the
 * long forms. A pattern as the argument picks tests by name. */
#include "sim/sim.h"
#include "support/runner_gpu.h"
#include "support/testing.h"

static const runner_gpu ALL_CACHED = {.cached = 1, .pcie_fraction = -1};
static const runner_gpu CPU_MISSES = {.in_ram = 1, .pcie_fraction = 0};
static const runner_gpu INT8 = {.cached = 1, .pcie_fraction = -1, .kv = MORAINE_KV_INT8};
static const runner_gpu INT8_IN_RAM = {
    .cached = 0.5F, .in_ram = 1, .pcie_fraction = 1, .kv = MORAINE_KV_INT8, .kv_resident = 512};

static const suite_model A = SUITE_RANDOM_A | SUITE_MTP, B = SUITE_RANDOM_B | SUITE_MTP;

static int install(void **state) {
    (void)state;
    mr_sim_install(&(mr_sim_config){0});
    return 0;
}

static int nothing_is_held(void **state) {
    (void)state;
    return mr_sim_count().vram_bytes || mr_sim_count().pinned_bytes;
}

static const suite_target *with(runner_gpu placement) {
    static runner_gpu gpu;
    static suite_target target;
    gpu = placement;
    target = runner_gpu_target(&gpu);
    return &target;
}

static void speculative_rows(void **state) {
    (void)state;
    suite_speculative_rows(with(ALL_CACHED), B, 9, 24, 1);
    suite_speculative_rows(with(CPU_MISSES), SUITE_RANDOM_B, 1, 12, 2);
}

static void checkpoints(void **state) {
    (void)state;
    suite_checkpoints(with(ALL_CACHED), B, 14);
    suite_checkpoints(with(INT8_IN_RAM), B, 21);
}

static void held_rows(void **state) {
    (void)state;
    suite_held_rows(with(ALL_CACHED), B, 2, MR_DECODE_ROWS - 1);
    suite_held_rows(with(INT8), SUITE_PICO | SUITE_MTP, 33, 3);
}

static void poison(void **state) {
    (void)state;
    suite_poison(with(ALL_CACHED), B, 20);
    suite_poison(with(INT8), B, 9);
}

static void drafts(void **state) {
    (void)state;
    suite_mtp(with(ALL_CACHED), A, 13);
    suite_mtp(with(INT8), B, 21);
}

static void golden_drafts(void **state) {
    (void)state;
    suite_golden_mtp(with(ALL_CACHED), SUITE_PICO | SUITE_MTP, "five");
    suite_golden_mtp(with(ALL_CACHED), SUITE_PICO_BF16 | SUITE_MTP, "five");
}

static void speculation(void **state) {
    (void)state;
    const runner_gpu tiers = {.cached = 0.25F, .in_ram = 1, .pcie_fraction = 0.5F};
    suite_speculation(with(tiers), SUITE_PICO | SUITE_MTP, (const char *const[]){"hello", NULL});
}

static void int8_logits(void **state) {
    (void)state;
    suite_logits(with(INT8), SUITE_PICO, "short", 61);
}

static void kv_in_ram(void **state) {
    (void)state;
    runner_gpu_check_placement(INT8_IN_RAM, B, 3 * MR_PAGE_TOKENS);
}

static void moves(void **state) {
    (void)state;
    runner_gpu_check_moves(ALL_CACHED, B);
    runner_gpu_check_moves(INT8_IN_RAM, B);
}

static void window(void **state) {
    (void)state;
    runner_gpu_check_window(ALL_CACHED, B);
}

static void selection(void **state) {
    (void)state;
    runner_gpu_check_selection();
}

#define TEST(check) cmocka_unit_test_setup_teardown(check, install, nothing_is_held)

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(speculative_rows), TEST(checkpoints),   TEST(held_rows),   TEST(poison),
        TEST(drafts),           TEST(golden_drafts), TEST(speculation), TEST(int8_logits),
        TEST(kv_in_ram),        TEST(moves),         TEST(window),      TEST(selection),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
