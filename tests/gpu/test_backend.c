/* The GPU back end on the simulated GPU: a short check of every configuration, and a closer one of shapes,
 * types and pass sizes. test_full.c has the long checks. A pattern as the argument picks tests by name. */
#include "sim/sim.h"
#include "support/runner_gpu.h"
#include "support/testing.h"

typedef struct configuration {
    mr_sim_config sim;
    runner_gpu gpu;
} configuration;

enum { SMALL_SHARED = 64 << 10 };

static configuration all_cached = {.gpu = {.cached = 1, .pcie_fraction = -1}};
static configuration some_cached = {.gpu = {.cached = 0.5F, .in_ram = 1, .pcie_fraction = 0.5F}};
static configuration cpu_misses = {.sim = {.shared_bytes = SMALL_SHARED},
                                   .gpu = {.in_ram = 1, .pcie_fraction = 0}};
static configuration pcie_misses = {.sim = {.shared_bytes = SMALL_SHARED, .gfx11_tiles = true},
                                    .gpu = {.in_ram = 1, .pcie_fraction = 1}};
static configuration from_disk = {.sim = {.shared_bytes = SMALL_SHARED, .gfx12_tiles = true},
                                  .gpu = {.cached = 0.25F, .in_ram = 0.25F, .pcie_fraction = -1}};
static configuration unpinned = {
    .sim = {.shared_bytes = SMALL_SHARED, .gfx11_tiles = true, .refuse_pins = true},
    .gpu = {.cached = 1, .in_ram = 1, .pcie_fraction = -1, .tight = true}};

/* So that every launch that can be divided is. */
static configuration watchdog = {.sim = {.launch_flops = 1}, .gpu = {.cached = 1, .pcie_fraction = -1}};
static configuration integrated = {
    .sim = {.shared_bytes = SMALL_SHARED, .multiprocessors = 4, .gfx11_tiles = true, .integrated = true},
    .gpu = {.cached = 1, .spare = 0.25F, .in_ram = 0.8F, .pcie_fraction = -1}};

static suite_target install(void **state) {
    configuration *chosen = *state;
    mr_sim_install(&chosen->sim);
    return runner_gpu_target(&chosen->gpu);
}

static void golden_layers(void **state) {
    suite_target target = install(state);
    suite_golden_layers(&target);
}

static void short_logits(void **state) {
    suite_target target = install(state);
    suite_logits(&target, SUITE_PICO, "short", SUITE_ALL_ROWS);
}

static void short_chats(void **state) {
    suite_target target = install(state);
    suite_replies(&target, SUITE_PICO, suite_short_chats);

    /* The configuration is what its name says. */
    const runner_gpu *gpu = target.user;
    const moraine_stats *stats = &gpu->stats;
    assert_int_equal(stats->expert_hits > 0, gpu->cached > 0);
    if (!gpu->tight)
        assert_int_equal(stats->expert_misses > 0, gpu->cached < 1);
    if (gpu->pcie_fraction >= 0) {
        assert_int_equal(stats->misses_on_cpu > 0, gpu->pcie_fraction < 1);
        assert_int_equal(stats->misses_on_cpu<stats->expert_misses, gpu->pcie_fraction> 0);
    }
}

static void operations(void **state) {
    suite_target target = install(state);
    for (suite_model model = SUITE_RANDOM_A; model <= SUITE_RANDOM_C; model++) {
        suite_layers(&target, model, 5);
        suite_layers(&target, model, 21);
    }
}

static void random_models(void **state) {
    suite_target target = install(state);
    for (suite_model model = SUITE_RANDOM_A; model <= SUITE_RANDOM_C; model++)
        suite_logits(&target, model, NULL, model == SUITE_RANDOM_A ? 7 : 30);
}

static void equal_bits(void **state) {
    suite_target target = install(state);
    suite_decode_rows(&target, SUITE_RANDOM_A, 40, 9);
    suite_two_sequences(&target, SUITE_RANDOM_B);
    suite_state_reuse(&target, SUITE_RANDOM_B);
}

static void divided_launches(void **state) {
    suite_target target = install(state);
    suite_logits(&target, SUITE_PICO, "long", 350);
    suite_logits(&target, SUITE_RANDOM_E, NULL, SUITE_ALL_ROWS);
}

#define TEST(check, configuration)                                                                           \
    { #check "/" #configuration, check, NULL, NULL, &(configuration) }
#define BRIEFLY(configuration)                                                                               \
    TEST(golden_layers, configuration), TEST(short_logits, configuration), TEST(short_chats, configuration)

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        BRIEFLY(all_cached),
        BRIEFLY(some_cached),
        BRIEFLY(cpu_misses),
        BRIEFLY(pcie_misses),
        BRIEFLY(from_disk),
        BRIEFLY(unpinned),
        BRIEFLY(integrated),
        TEST(operations, some_cached),
        TEST(operations, pcie_misses),
        TEST(random_models, some_cached),
        TEST(equal_bits, all_cached),
        TEST(divided_launches, watchdog),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
