/* The self-test on each of the machine's GPUs, which must pass it as they are, with every error well within
 * its tolerance. `--fast` and `--portable` test only those kernels, and `--simulated` takes a simulated GPU
 * of each family. */
#include "selftest/selftest.h"
#include "sim/sim.h"
#include "support/testing.h"

#include <string.h>

static bool print_checks(const mr_checks *checks) {
    bool has_margin = true;
    for (const mr_check *check = checks->list; check < checks->list + checks->count; check++) {
        print_message("  %-40s %.4f of %.2f\n", check->name, check->error, check->tolerance);
        has_margin &= check->error <= 0.6 * check->tolerance;
    }
    if (checks->fault.status != MORAINE_OK)
        print_message("  %s\n", checks->fault.message);
    return has_margin;
}

static const char *option = "";

/* Then once more with the portable kernels, which a sound GPU never needs. */
static void check_gpu(uint32_t index) {
    static mr_selftest test;
    for (int portable = 0; portable < 2; portable++) {
        if (strcmp(option, portable ? "--fast" : "--portable") == 0)
            continue;
        assert_ok(mr_selftest_run(index, portable ? &(mr_verdict){.outcome = MR_SELFTEST_CRASHED} : NULL,
                                  NULL, &test, &error));
        print_message("GPU %u, %s kernels, in %.2f s:\n", index, portable ? "portable" : "fast",
                      test.seconds);
        const bool kernels = print_checks(portable ? &test.portable : &test.fast),
                   launches = print_checks(&test.launches);
        assert_string_equal(test.verdict.failure, "");
        assert_true(kernels && launches);
    }
}

static void real_gpus(void **state) {
    (void)state;
    uint32_t tested = 0;
    for (uint32_t index = 0; index < mr_device_count(); index++) {
        if (mr_device_probe(index, &(mr_device_info){0}, NULL) == MORAINE_OK) {
            check_gpu(index);
            tested++;
        }
    }
    if (!tested)
        skip_because("there is no GPU");
}

static void simulated_gpus(void **state) {
    (void)state;
    mr_sim_install(&(mr_sim_config){0});
    mr_sim_add(&(mr_sim_config){.shared_bytes = 64 << 10, .gfx11_tiles = true});
    mr_sim_add(&(mr_sim_config){.shared_bytes = 64 << 10, .gfx12_tiles = true});
    for (uint32_t index = 0; index < 3; index++)
        check_gpu(index);
}

int main(int argc, char **argv) {
    const struct CMUnitTest real[] = {cmocka_unit_test(real_gpus)};
    const struct CMUnitTest simulated[] = {cmocka_unit_test(simulated_gpus)};
    if (argc > 1)
        option = argv[1];
    if (strcmp(option, "--simulated") == 0)
        return cmocka_run_group_tests(simulated, NULL, NULL);
    return cmocka_run_group_tests(real, NULL, NULL);
}
