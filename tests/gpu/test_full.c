/* Every golden, with all, some and none of the experts in VRAM and in every KV mode, on the machine's GPU.
 *
 *   test_full [--simulated] [PATTERN]
 *
 * The simulated GPU takes many minutes for this, so it is used only when asked for. */
#include "sim/sim.h"
#include "support/runner_gpu.h"
#include "support/testing.h"

#include <string.h>

static runner_gpu all_cached = {.cached = 1, .pcie_fraction = -1};
static runner_gpu some_cached = {.cached = 0.5F, .in_ram = 1, .pcie_fraction = 0.5F};
static runner_gpu none_cached = {.in_ram = 1, .pcie_fraction = -1};
static runner_gpu from_disk = {.cached = 0.25F, .in_ram = 0.25F, .pcie_fraction = -1};

/* With nothing cached nothing is swapped, so each expert stays on its side. */
static runner_gpu cpu_misses = {.in_ram = 1, .pcie_fraction = 0};
static runner_gpu pcie_misses = {.in_ram = 1, .pcie_fraction = 1};
static runner_gpu tight = {.cached = 1, .in_ram = 1, .pcie_fraction = 1, .tight = true};
static runner_gpu int8 = {.cached = 1, .pcie_fraction = -1, .kv = MORAINE_KV_INT8};
static runner_gpu kv_in_ram = {.cached = 1, .pcie_fraction = -1, .kv_resident = 512};
static runner_gpu int8_in_ram = {
    .cached = 1, .pcie_fraction = -1, .kv = MORAINE_KV_INT8, .kv_resident = 2048};

enum { NEAR_PAGE_END = 250 };

static suite_target on_gpu(void **state) {
    moraine_error error;
    if (mr_device_choose(&(uint32_t){0}, &error) != MORAINE_OK)
        skip_because(error.message);
    return runner_gpu_target(*state);
}

static void layers(void **state) {
    suite_target target = on_gpu(state);
    for (suite_model model = SUITE_RANDOM_A; model <= SUITE_RANDOM_C; model++) {
        suite_layers(&target, model, 5);
        suite_layers(&target, model, 150);
    }
    suite_golden_layers(&target);
}

static void logits(void **state) {
    suite_target target = on_gpu(state);
    const uint32_t pass_rows[] = {1, MR_DECODE_ROWS, 61, SUITE_ALL_ROWS};
    for (size_t i = 0; i < MR_COUNT(pass_rows); i++) {
        suite_logits(&target, SUITE_PICO, NULL, pass_rows[i]);
        for (suite_model model = SUITE_RANDOM_A; model <= SUITE_RANDOM_C; model++)
            suite_logits(&target, model, NULL, pass_rows[i]);
    }
}

static void replies(void **state) {
    suite_target target = on_gpu(state);
    suite_replies(&target, SUITE_PICO, NULL);
}

/* These two are short enough for an interpreted GPU. */
static void pico(void **state) {
    suite_target target = on_gpu(state);
    suite_logits(&target, SUITE_PICO, NULL, SUITE_ALL_ROWS);
    suite_logits(&target, SUITE_PICO, "short", MR_DECODE_ROWS);
    suite_replies(&target, SUITE_PICO, suite_short_chats);
    suite_speculation(&target, SUITE_PICO | SUITE_MTP, (const char *[]){"hello", "repeat", NULL});
}

static void pico_short(void **state) {
    suite_target target = on_gpu(state);
    suite_logits(&target, SUITE_PICO, "short", SUITE_ALL_ROWS);
    suite_logits(&target, SUITE_PICO, "five", 1);
    suite_replies(&target, SUITE_PICO, suite_short_chats);
}

static void bf16(void **state) {
    suite_target target = on_gpu(state);
    suite_logits(&target, SUITE_PICO_BF16, NULL, 1);
    suite_logits(&target, SUITE_PICO_BF16, NULL, SUITE_ALL_ROWS);
    suite_replies(&target, SUITE_PICO_BF16, NULL);
}

static void equal_bits(void **state) {
    suite_target target = on_gpu(state);
    suite_decode_rows(&target, SUITE_PICO, 300, 24);
    for (suite_model model = SUITE_RANDOM_A; model <= SUITE_RANDOM_C; model++) {
        suite_decode_rows(&target, model, 60, 24);
        suite_two_sequences(&target, model);
        suite_state_reuse(&target, model);
    }
}

static void drafts(void **state) {
    suite_target target = on_gpu(state);
    for (suite_model model = SUITE_RANDOM_A; model <= SUITE_RANDOM_C; model++)
        suite_mtp(&target, model | SUITE_MTP, 45);
    suite_golden_mtp(&target, SUITE_PICO | SUITE_MTP, NULL);
    suite_speculation(&target, SUITE_PICO | SUITE_MTP, NULL);
}

static void bf16_drafts(void **state) {
    suite_target target = on_gpu(state);
    suite_golden_mtp(&target, SUITE_PICO_BF16 | SUITE_MTP, NULL);
    suite_golden_mtp(&target, SUITE_PICO_BF16 | SUITE_STANDALONE_MTP, NULL);
    suite_speculation(&target, SUITE_PICO_BF16 | SUITE_MTP, NULL);
}

static void states(void **state) {
    suite_target target = on_gpu(state);
    suite_speculative_rows(&target, SUITE_PICO | SUITE_MTP, 3 * MR_PAGE_TOKENS - 6, 40, 1);
    suite_speculative_rows(&target, SUITE_RANDOM_B, 1, 40, 2);
    for (suite_model model = SUITE_RANDOM_A; model <= SUITE_RANDOM_C; model++) {
        suite_speculative_rows(&target, model | SUITE_MTP, NEAR_PAGE_END, 40, model);
        suite_checkpoints(&target, model | SUITE_MTP, NEAR_PAGE_END + model);
        suite_held_rows(&target, model | SUITE_MTP, MR_PAGE_TOKENS - 2, 3 + model);
        suite_poison(&target, model | SUITE_MTP, 40);
    }
}

static void placement(void **state) {
    const runner_gpu *gpu = on_gpu(state).user;
    runner_gpu_check_placement(*gpu, SUITE_RANDOM_A | SUITE_MTP, 3000);
    runner_gpu_check_moves(*gpu, SUITE_RANDOM_A | SUITE_MTP);
}

static void long_context(void **state) {
    suite_target target = on_gpu(state);
    suite_recall(&target, 15000);
    runner_gpu_check_window(*(runner_gpu *)target.user, SUITE_RANDOM_A | SUITE_MTP);
}

static void selection(void **state) {
    on_gpu(state);
    runner_gpu_check_selection();
}

#define TEST(check, placement)                                                                               \
    { #check "/" #placement, check, NULL, NULL, &(placement) }
#define GOLDENS(placement)                                                                                   \
    TEST(layers, placement), TEST(logits, placement), TEST(replies, placement), TEST(bf16, placement)
#define KV_MODE(mode) TEST(states, mode), TEST(long_context, mode)

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        GOLDENS(all_cached),          GOLDENS(some_cached),
        GOLDENS(none_cached),         TEST(replies, from_disk),
        TEST(equal_bits, all_cached), TEST(selection, all_cached),
        TEST(drafts, all_cached),     TEST(drafts, some_cached),
        TEST(drafts, from_disk),      TEST(bf16_drafts, all_cached),
        TEST(states, cpu_misses),     TEST(states, pcie_misses),
        TEST(placement, tight),       TEST(placement, pcie_misses),
        TEST(drafts, int8),           TEST(logits, int8),
        KV_MODE(all_cached),          KV_MODE(int8),
        KV_MODE(kv_in_ram),           KV_MODE(int8_in_ram),
        TEST(placement, kv_in_ram),   TEST(placement, int8_in_ram),
        TEST(pico, some_cached),      TEST(pico_short, int8),
    };
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--simulated") == 0)
            mr_sim_install(&(mr_sim_config){0});
        else
            cmocka_set_test_filter(argv[i]);
    }
    return cmocka_run_group_tests(tests, NULL, NULL);
}
