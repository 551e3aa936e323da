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
    double misses;    /* the share of a pass's time, on average, that varies at random */
    double doubtful;  /* the share of drafts that are wrong and have a low probability; `acceptance` is of the
                         rest */
    double fifth_row; /* its extra cost, where kernels take four rows at a time */
} world;

static double pass_cost(world w, uint32_t drafts) {
    return 1 + drafts * w.row_cost + (drafts >= 4) * w.fifth_row;
}

/* When up to `drafts` are made, and a doubtful one ends them unverified. */
static double rate_with(world w, uint32_t drafts) {
    double tokens = 1, cost = 1, reached = 1;
    for (uint32_t i = 1; i <= drafts; i++) {
        cost += reached * w.mtp_cost;
        reached *= 1 - w.doubtful;
        cost += reached * (pass_cost(w, i) - pass_cost(w, i - 1));
        tokens += reached * pow(w.acceptance, i);
    }
    return tokens / cost;
}

static double best_rate(world w) {
    double best = 0;
    for (uint32_t drafts = 0; drafts <= MR_MAX_DRAFTS; drafts++)
        best = fmax(best, rate_with(w, drafts));
    return best;
}

/* One answer, drafted as the engine does it. Returns tokens in the time of a plain pass. */
static double decode(mr_spec_tuner *tuner, world w, uint32_t passes) {
    mr_spec_stats *stats = &tuner->stats;
    double tokens = 0, seconds = 0;
    for (uint32_t pass = 0; pass < passes; pass++) {
        mr_spec_probe probe = mr_tuner_probe(tuner);
        mr_proposal proposal = {0};
        float probabilities[MR_MAX_DRAFTS];
        while (probe != MR_PROBE_PLAIN && proposal.count < MR_MAX_DRAFTS) {
            if (!mr_spec_mtp_step_pays(tuner, &proposal, (bool[]){true}, 1, 1, MR_MAX_DRAFTS,
                                       proposal.count)) {
                if (probe == MR_PROBE_NONE)
                    break;
                probe = MR_PROBE_NONE;
            }
            const float probability = probabilities[proposal.count] = uniform() < w.doubtful ? 0.1F : 0.7F;
            mr_proposal_add(&proposal, mr_spec_rate_by_probability(stats, probability)->value);
            mr_tuner_mtp_ran(tuner, 1, noisy(w.mtp_cost));
        }
        mr_spec_allocate(tuner, &proposal, 1, 1, MR_MAX_DRAFTS);
        uint32_t sampled = 1;
        for (uint32_t i = 0; i < MR_MIN(proposal.count, sampled); i++) {
            const bool right = probabilities[i] > 0.5F && uniform() < w.acceptance;
            mr_spec_learn_mtp(stats, i, probabilities[i], right);
            sampled += right && i < proposal.granted;
        }
        const double luck = 1 + w.misses * (-log(1 - uniform()) - 1), cost = pass_cost(w, proposal.granted);
        mr_tuner_pass_ran(tuner, 1, 1 + proposal.granted, sampled, luck * noisy(cost));
        tokens += sampled;
        seconds += cost + w.mtp_cost * proposal.count;
    }
    return tokens / seconds;
}

static void the_draft_length_comes_near_the_best(void **state) {
    (void)state;
    const world worlds[] = {
        {.row_cost = 0.1, .mtp_cost = 0.08, .acceptance = 0.85},
        {.row_cost = 0.35, .mtp_cost = 0.1, .acceptance = 0.85},
        {.row_cost = 0.1, .mtp_cost = 0.08, .acceptance = 0.5},
        {.row_cost = 0.8, .mtp_cost = 0.1, .acceptance = 0.6},
        {.row_cost = 0.03, .mtp_cost = 0.03, .acceptance = 0.95},
        {.row_cost = 0.3, .mtp_cost = 0.06, .acceptance = 0.75, .misses = 0.25},
        {.row_cost = 0.3, .mtp_cost = 0.05, .acceptance = 0.9, .misses = 0.4, .doubtful = 0.3},
        {.row_cost = 0.05, .mtp_cost = 0.03, .acceptance = 0.9, .doubtful = 0.1, .fifth_row = 0.3},
    };
    for (size_t i = 0; i < MR_COUNT(worlds); i++) {
        mr_spec_tuner tuner = mr_tuner_start();
        decode(&tuner, worlds[i], 500);
        const double share = decode(&tuner, worlds[i], 100000) / best_rate(worlds[i]);
        assert_at_most(0.98, share, "the share of the best rate in world %zu", i);
    }
}

static void a_useless_mtp_layer_costs_little_and_is_given_another_chance(void **state) {
    (void)state;
    world w = {.row_cost = 0.1, .mtp_cost = 0.1};
    mr_spec_tuner tuner = mr_tuner_start();
    assert_at_most(0.97, decode(&tuner, w, 256), "the rate while it is found out");
    assert_at_most(0.99, decode(&tuner, w, 5000), "the rate afterwards");
    w.acceptance = 0.85;
    decode(&tuner, w, 1000);
    assert_at_most(0.9 * rate_with(w, 4), decode(&tuner, w, 2000), "the rate once it is useful");
}

static void rows_go_to_the_likeliest_drafts(void **state) {
    (void)state;
    const mr_spec_tuner tuner = mr_tuner_start();
    mr_proposal proposals[] = {{3, {0.9F, 0.8F, 0.7F}, 0}, {2, {0.85F, 0.1F}, 0}, {0}, {1, {0.2F}, 0}};
    mr_spec_allocate(&tuner, proposals, 4, 4, 3);
    assert_true(proposals[0].granted == 2 && proposals[1].granted == 1 &&
                proposals[2].granted + proposals[3].granted == 0);
    mr_spec_allocate(&tuner, proposals + 1, 3, 3, 5);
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
        cmocka_unit_test(a_useless_mtp_layer_costs_little_and_is_given_another_chance),
        cmocka_unit_test(rows_go_to_the_likeliest_drafts),
        cmocka_unit_test(the_better_form_of_the_rms_wins),
        cmocka_unit_test(a_file_of_version_1_still_opens),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
