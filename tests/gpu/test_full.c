/* Every golden, with all, some and none of the experts in VRAM, on the machine's GPU.
 *
 *   test_full [--simulated] [PATTERN]
 *
 * The simulated GPU takes many minutes for this, so it is used only when asked for. */
#include "sim/sim.h"
#include "support/rig_gpu.h"
#include "support/testing.h"

#include <string.h>

static rig_gpu all_cached = {.cached = 1, .pcie_fraction = -1};
static rig_gpu some_cached = {.cached = 0.5F, .in_ram = 1, .pcie_fraction = 0.5F};
static rig_gpu none_cached = {.in_ram = 1, .pcie_fraction = -1};
static rig_gpu from_disk = {.cached = 0.25F, .in_ram = 0.25F, .pcie_fraction = -1};

static suite_target on_gpu(void **state) {
    moraine_error error;
    if (mr_device_probe(0, &(mr_device_info){0}, &error) != MORAINE_OK)
        skip_because(error.message);
    return rig_gpu_target(*state);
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

#define TEST(check, placement)                                                                               \
    { #check "/" #placement, check, NULL, NULL, &(placement) }
#define GOLDENS(placement)                                                                                   \
    TEST(layers, placement), TEST(logits, placement), TEST(replies, placement), TEST(bf16, placement)

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        GOLDENS(all_cached),      GOLDENS(some_cached),         GOLDENS(none_cached),
        TEST(replies, from_disk), TEST(equal_bits, all_cached),
    };
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--simulated") == 0)
            mr_sim_install(&(mr_sim_config){0});
        else
            cmocka_set_test_filter(argv[i]);
    }
    return cmocka_run_group_tests(tests, NULL, NULL);
}
