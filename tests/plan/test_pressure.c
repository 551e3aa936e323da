/* The watermarks of memory pressure. */
#include "plan/pressure.h"
#include "support/testing.h"

static void pressure_gives_at_once_and_takes_again_slowly(void **state) {
    (void)state;
    mr_pressure p = mr_pressure_start(1000, 100);
    assert_int_equal(mr_pressure_decide(&p, 100, 50), 0);
    assert_int_equal(mr_pressure_decide(&p, 99, 51), 101);
    assert_int_equal(mr_pressure_decide(&p, -300, 52), 500);
    p.yielded = 600;
    assert_int_equal(mr_pressure_decide(&p, 150, 60), 0);
    assert_int_equal(mr_pressure_decide(&p, 5000, 59 + MR_PRESSURE_CALM_SECONDS), 0);
    assert_int_equal(mr_pressure_decide(&p, 5000, 60 + MR_PRESSURE_CALM_SECONDS), -600);
    assert_int_equal(mr_pressure_decide(&p, 250, 61 + MR_PRESSURE_CALM_SECONDS), -50);
    assert_int_equal(mr_pressure_decide(&p, INT64_MAX, 1000), 0);
    p = mr_pressure_start(0, 100); /* the user wants all there is */
    assert_int_equal(mr_pressure_decide(&p, 0, 1), 0);
    assert_int_equal(mr_pressure_decide(&p, -1, 2), 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pressure_gives_at_once_and_takes_again_slowly),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
