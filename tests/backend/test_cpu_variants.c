/* The sibling architectures and control vectors, on the reference and on this processor's best kernels. */
#include "support/rig.h"
#include "support/testing.h"

static void siblings(void **state) {
    const suite_target target = rig_cpu_target(*state);
    suite_sibling(&target, SUITE_RANDOM_D);
    suite_sibling(&target, SUITE_RANDOM_E);
}

static void steering(void **state) {
    const suite_target target = rig_cpu_target(*state);
    suite_steering(&target);
}

int main(void) {
    rig_cpu reference = {.level = MR_CPU_REFERENCE, .threads = 1},
            fast = {.level = mr_cpu_detect(), .threads = 2};
    const struct CMUnitTest tests[] = {
        {"siblings/reference", siblings, NULL, NULL, &reference},
        {"siblings/fast", siblings, NULL, NULL, &fast},
        {"steering/reference", steering, NULL, NULL, &reference},
        {"steering/fast", steering, NULL, NULL, &fast},
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
