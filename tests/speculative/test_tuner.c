/* How many drafts speculative decoding makes, for made-up costs and acceptance rates. */
#include "base/numbers.h"
#include "speculative/tuner_file.h"
#include "support/random.h"
#include "support/testing.h"

#include <math.h>

static uint64_t seed = 1;

static double uniform(void) {
    return (double)(random_bits(&seed) >> 11) * 0x1p-53;
}

static double noisy(double seconds) {
    return seconds * (0.95 + 0.1 * uniform());
}

typedef struct world {
    double row_cost, mtp_cost, acceptance;
    double misses; /* the share of a pass's time, on average, that varies at random */
} world;

static double rate_with(world w, uint32_t drafts) {
    return (1 - pow(w.acceptance, drafts + 1)) / (1 - w.acceptance) /
           (1 + drafts * (w.row_cost + w.mtp_cost));
}

/* One answer, drafted as the engine does it. Returns tokens in the time of a plain pass. */
static double decode(mr_spec_tuner *tuner, world w, uint32_t passes) {
    mr_spec_stats *stats = &tuner->stats;
    double tokens = 0, seconds = 0;
    for (uint32_t pass = 0; pass < passes; pass++) {
        mr_spec_probe probe = mr_tuner_probe(tuner);
        mr_proposal proposal = {0};
        while (probe != MR_PROBE_PLAIN && proposal.count < MR_MAX_DRAFTS) {
            if (!mr_spec_mtp_step_pays(stats, &proposal, (bool[]){true}, 1, 1, MR_MAX_DRAFTS,
                                       proposal.count)) {
                if (probe == MR_PROBE_NONE)
                    break;
                probe = MR_PROBE_NONE;
            }
            mr_proposal_add(&proposal, mr_spec_rate_by_probability(stats, 0.7F)->value);
            mr_tuner_mtp_ran(tuner, 1, noisy(w.mtp_cost));
        }
        mr_spec_allocate(stats, &proposal, 1, 1, MR_MAX_DRAFTS, proposal.count);
        bool right = true;
        for (uint32_t i = 0; i < MR_MIN(proposal.count, proposal.granted + 1) && right; i++) {
            right = uniform() < w.acceptance;
            mr_accept_rate_update(&stats->by_depth[i], right);
            mr_accept_rate_update(mr_spec_rate_by_probability(stats, 0.7F), right);
            tokens += right && i < proposal.granted;
        }
        const double luck = 1 + w.misses * (-log(1 - uniform()) - 1);
        mr_tuner_pass_ran(tuner, 1 + proposal.granted, luck * noisy(1 + w.row_cost * proposal.granted));
        tokens++;
        seconds += 1 + w.row_cost * proposal.granted + w.mtp_cost * proposal.count;
    }
    return tokens / seconds;
}

static void the_draft_length_comes_near_the_best(void **state) {
    (void)state;
    const world worlds[] = {{0.1, 0.08, 0.85, 0},
                            {0.35, 0.1, 0.85, 0},
                            {0.1, 0.08, 0.5, 0},
                            {0.8, 0.1, 0.6, 0},
                            {0.03, 0.03, 0.95, 0}};
    for (size_t i = 0; i < MR_COUNT(worlds); i++) {
        double best = 0;
        for (uint32_t drafts = 0; drafts <= MR_MAX_DRAFTS; drafts++)
            best = fmax(best, rate_with(worlds[i], drafts));
        mr_spec_tuner tuner = mr_tuner_start();
        decode(&tuner, worlds[i], 500);
        assert_at_most(0.95 * best, decode(&tuner, worlds[i], 20000), "the rate in world %zu", i);
    }
}

static void misses_do_not_mislead_the_estimate_of_a_rows_cost(void **state) {
    (void)state;
    const world w = {0.3, 0.06, 0.75, 0.25};
    mr_spec_tuner tuner = mr_tuner_start();
    decode(&tuner, w, 500);
    assert_at_most(0.98 * rate_with(w, 2), decode(&tuner, w, 100000), "the rate");
}

static void a_useless_mtp_layer_costs_little_and_is_given_another_chance(void **state) {
    (void)state;
    world w = {0.1, 0.1, 0, 0};
    mr_spec_tuner tuner = mr_tuner_start();
    assert_at_most(0.97, decode(&tuner, w, 256), "the rate while it is found out");
    assert_at_most(0.99, decode(&tuner, w, 5000), "the rate afterwards");
    w.acceptance = 0.85;
    decode(&tuner, w, 1000);
    assert_at_most(0.9 * rate_with(w, 4), decode(&tuner, w, 2000), "the rate once it is useful");
}

static void rows_go_to_the_likeliest_drafts(void **state) {
    (void)state;
    const mr_spec_stats stats = mr_tuner_start().stats;
    mr_proposal proposals[] = {{3, {0.9F, 0.8F, 0.7F}, 0}, {2, {0.85F, 0.1F}, 0}, {0}, {1, {0.2F}, 0}};
    mr_spec_allocate(&stats, proposals, 4, 4, 3, 0);
    assert_true(proposals[0].granted == 2 && proposals[1].granted == 1 &&
                proposals[2].granted + proposals[3].granted == 0);
    mr_spec_allocate(&stats, proposals + 1, 3, 3, 5, 0);
    assert_true(proposals[1].granted == 1 && proposals[3].granted == 0);
}

static void the_better_form_of_the_rms_wins(void **state) {
    (void)state;
    mr_spec_stats stats = mr_tuner_start().stats;
    for (int joint_is_better = 1; joint_is_better >= 0; joint_is_better--) {
        uint32_t chosen = 0;
        for (int trial = 0; trial < 4000; trial++) {
            const double draw = uniform(); /* 79% against 73%, and mostly on the same tokens */
            const bool better = draw < 0.79, worse = draw < 0.70 || draw > 0.97;
            mr_spec_learn_rms(&stats, joint_is_better ? better : worse, joint_is_better ? worse : better);
            chosen += mr_spec_joint_rms(&stats) == joint_is_better;
        }
        assert_in_range(chosen, 3500, 3999);
    }
}

static void a_file_of_version_1_still_opens(void **state) {
    (void)state;
    mr_spec_stats stats = {0};
    assert_ok(mr_spec_stats_load(MR_SOURCE_DIR "/tests/speculative/version1.drafts", &stats, &error));
    assert_true(stats.by_depth[6].value == 0.5F && stats.by_probability[7].trials == 20 &&
                stats.by_match[0].value == 0.75F);
    assert_true(stats.row_cost[6] == 0.125F && stats.mtp_cost == 0.0625F && mr_spec_joint_rms(&stats));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_draft_length_comes_near_the_best),
        cmocka_unit_test(misses_do_not_mislead_the_estimate_of_a_rows_cost),
        cmocka_unit_test(a_useless_mtp_layer_costs_little_and_is_given_another_chance),
        cmocka_unit_test(rows_go_to_the_likeliest_drafts),
        cmocka_unit_test(the_better_form_of_the_rms_wins),
        cmocka_unit_test(a_file_of_version_1_still_opens),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
