/* The Qwen3.5 family, the Coder's MTP layer and control vectors on the simulated GPU, or with --gpu
 * on the machine's.
 *
 *   test_variants [--gpu] [PATTERN] */
#include "sim/sim.h"
#include "support/runner.h"
#include "support/runner_gpu.h"
#include "support/testing.h"

#include <string.h>

enum { SMALL_SHARED = 64 << 10 };

static bool on_real_gpu;

static suite_target with(mr_sim_config sim, runner_gpu placement) {
    static runner_gpu gpu;
    if (!on_real_gpu)
        mr_sim_install(&sim);
    gpu = placement;
    return runner_gpu_target(&gpu);
}

/* Every miss crosses PCIe, so that equal bits can be asked for. */
static void routed(void **state) {
    (void)state;
    const suite_target target =
        with((mr_sim_config){0}, (runner_gpu){.cached = 0.5F, .in_ram = 1, .pcie_fraction = 1});
    suite_qwen35(&target, SUITE_RANDOM_D);
}

static void routed_to_cpu(void **state) {
    (void)state;
    const suite_target target = with((mr_sim_config){.shared_bytes = SMALL_SHARED, .gfx12_tiles = true},
                                     (runner_gpu){.in_ram = 1, .kv = MORAINE_KV_INT8});
    suite_logits(&target, SUITE_RANDOM_D, NULL, 70);
}

static void dense(void **state) {
    (void)state;
    const suite_target target = with((mr_sim_config){.shared_bytes = SMALL_SHARED, .gfx11_tiles = true},
                                     (runner_gpu){.cached = 1, .pcie_fraction = -1});
    suite_qwen35(&target, SUITE_RANDOM_E);
}

/* Dense attention over several pages, some of which are in RAM. */
static void long_context(void **state) {
    (void)state;
    const runner_gpu in_ram = {.cached = 1, .pcie_fraction = 1, .kv_resident = 2 * MR_PAGE_TOKENS};
    const suite_target target = with((mr_sim_config){0}, in_ram);
    suite_layers(&target, SUITE_RANDOM_E, on_real_gpu ? 1500 : MR_PAGE_TOKENS + 11);
    if (on_real_gpu)
        runner_gpu_check_placement(in_ram, SUITE_RANDOM_D | SUITE_MTP, 20 * MR_PAGE_TOKENS);
}

/* The MTP layer has more experts than the model, which lie in all tiers. */
static void unpruned_mtp(void **state) {
    (void)state;
    const suite_target target =
        with((mr_sim_config){0}, (runner_gpu){.cached = 0.3F, .in_ram = 0.3F, .pcie_fraction = 0.5F});
    const mr_dims *dims = &runner_model(SUITE_RANDOM_A | SUITE_MTP)->weights.dims;
    assert_true(dims->mtp_experts > dims->experts && dims->mtp_experts % dims->experts != 0);
    suite_mtp(&target, SUITE_RANDOM_A | SUITE_MTP, 9);
}

/* Experts in all tiers, each with scales of its own. */
static void four_bit_floats(void **state) {
    (void)state;
    const suite_target target =
        with((mr_sim_config){0}, (runner_gpu){.cached = 0.3F, .in_ram = 0.3F, .pcie_fraction = 0.5F});
    suite_logits(&target, SUITE_RANDOM_F, NULL, 7);
    suite_logits(&target, SUITE_RANDOM_F, NULL, SUITE_ALL_ROWS);
}

static void yarn(void **state) {
    (void)state;
    const suite_target target = with((mr_sim_config){0}, (runner_gpu){.cached = 1, .pcie_fraction = -1});
    suite_logits(&target, SUITE_RANDOM_G, NULL, 70);
}

static void control_vectors(void **state) {
    (void)state;
    const suite_target target = with((mr_sim_config){0}, (runner_gpu){.cached = 1, .pcie_fraction = -1});
    suite_control_vectors(&target);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(routed),          cmocka_unit_test(routed_to_cpu),   cmocka_unit_test(dense),
        cmocka_unit_test(long_context),    cmocka_unit_test(unpruned_mtp),    cmocka_unit_test(yarn),
        cmocka_unit_test(control_vectors), cmocka_unit_test(four_bit_floats),
    };
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--gpu") == 0)
            on_real_gpu = true;
        else
            cmocka_set_test_filter(argv[i]);
    }
    return cmocka_run_group_tests(tests, NULL, NULL);
}
