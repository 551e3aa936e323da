/* The prefetch of prefill, against layers whose rows pick experts at given rates. */
#include "base/hash.h"
#include "experts/policy/prefetch.h"
#include "support/testing.h"

#include <math.h>

enum {
    LAYERS = 48,
    MISSING = 200,
    IN_TIME = 20
}; /* experts of a layer, and those that PCIe brings by its routing */

typedef struct totals {
    uint32_t sent, late_in_vain, idle;
} totals;

/* By the ranking, which lists the likeliest first. 50 reach 4 rows. */
static float expected_rows(uint32_t expert) {
    return 16 * exp2f(-(float)expert / 25);
}

/* A share `stale` of the experts belongs to an earlier topic, and gets no row. */
static totals run_pass(float stale) {
    mr_prefetch prefetch = mr_prefetch_start();
    totals sum = {0};
    for (uint32_t layer = 0; layer < LAYERS; layer++) {
        uint32_t sure = 0, unpicked = 0;
        while (sure < MISSING && expected_rows(sure) > prefetch.sure_rows)
            sure++;
        const uint32_t sent = sure + prefetch.guesses;
        for (uint32_t expert = 0; expert < sent; expert++) {
            const float draw = (float)(mr_random_at(layer, expert) >> 40) * 0x1p-24F;
            const bool in_vain = draw < stale + (1 - stale) * expf(-expected_rows(expert));
            unpicked += in_vain && expert < sure;
            sum.late_in_vain += in_vain && expert >= IN_TIME;
        }
        sum.sent += sent;
        sum.idle += sent < IN_TIME ? IN_TIME - sent : 0;
        mr_prefetch_observe(&prefetch, sure, unpicked, sent > IN_TIME);
    }
    return sum;
}

static void a_right_ranking_sends_every_sure_expert_and_no_late_guess(void **state) {
    (void)state;
    assert_int_equal(run_pass(0).sent, LAYERS * 50);
}

/* Sending all 50 would delay the misses by about 430. */
static void a_stale_ranking_only_fills_the_idle_time(void **state) {
    (void)state;
    const totals sum = run_pass(0.3F);
    assert_in_range(sum.late_in_vain, 0, 100);
    assert_in_range(sum.idle, 0, LAYERS * IN_TIME / 5);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_right_ranking_sends_every_sure_expert_and_no_late_guess),
        cmocka_unit_test(a_stale_ranking_only_fills_the_idle_time),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
