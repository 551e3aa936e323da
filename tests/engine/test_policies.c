/* The engine's pure policies, against made-up machines and conversations. */
#include "engine/chunk_budget.h"
#include "prefix_cache/checkpoints.h"
#include "speculative/lookup.h"
#include "speculative/tuner_file.h"
#include "support/random.h"
#include "support/testing.h"

#include <math.h>
#include <string.h>

static uint64_t dice = 1;

static double uniform(void) {
    return (double)(random_bits(&dice) >> 11) * 0x1p-53;
}

static double noisy(double seconds) {
    return seconds * (0.95 + 0.1 * uniform());
}

/* ---- Checkpoints ---- */

enum { TURN = 1, THOUGHT = 2 };

static void assert_cuts(const moraine_token *prompt, uint32_t count, uint32_t start, uint32_t known,
                        mr_checkpoint_positions expected) {
    mr_checkpoint_positions cuts =
        mr_checkpoints_plan((mr_boundary_tokens){TURN, THOUGHT}, prompt, count, start, known);
    assert_memory_equal(&cuts, &expected, sizeof cuts);
}

static void a_prompt_is_cut_only_where_it_pays(void **state) {
    (void)state;
    static const moraine_token prompt[3000] = {
        [0] = TURN, [1000] = TURN, [2000] = TURN, [2990] = TURN, [2996] = THOUGHT};
    assert_cuts(prompt, 3000, 0, 0, (mr_checkpoint_positions){1000, 0, 2996});
    assert_cuts(prompt, 3000, 0, 600, (mr_checkpoint_positions){1000, 512, 2996}); /* whole pages */
    assert_cuts(prompt, 3000, 1000, 2050, (mr_checkpoint_positions){0, 2048, 2996});
    assert_cuts(prompt, 3000, 1000, 2000,
                (mr_checkpoint_positions){0, 1792, 2996}); /* the message may go on */
    assert_cuts(prompt, 3000, 0, 1100,
                (mr_checkpoint_positions){1000, 0, 2996}); /* too near the system prompt's end */
    assert_cuts(prompt, 3000, 1000, 2010,
                (mr_checkpoint_positions){0, 2000, 2996}); /* moved back to its turn's start */
    assert_cuts(prompt, 3000, 2500, 2600, (mr_checkpoint_positions){0, 0, 2996});
    assert_cuts(prompt, 3000, 900, 3000, (mr_checkpoint_positions){0, 0, 2996});
    assert_cuts(prompt, 1003, 0, 0, (mr_checkpoint_positions){0, 0, 1002}); /* one message, and no thought */
    assert_cuts(prompt, 1, 0, 0, (mr_checkpoint_positions){0});
    assert_int_equal(mr_checkpoints_next((mr_checkpoint_positions){1000, 600, 2996}, 600, 3000), 1000);
    assert_int_equal(mr_checkpoints_next((mr_checkpoint_positions){1000, 600, 2996}, 2996, 3000), 3000);
}

static void an_edit_costs_about_its_distance_with_few_checkpoints(void **state) {
    (void)state;
    enum { SYSTEM = 5000, LONGEST_TURN = 600 };
    mr_checkpoint_ref marks[64] = {{.position = SYSTEM, .purpose = MR_FOR_SHARING}};
    size_t count = 1;
    for (uint32_t end = SYSTEM; end < 260000;) {
        end += 1 + (uint32_t)(uniform() * LONGEST_TURN);
        marks[count++] = (mr_checkpoint_ref){.position = end};
        mr_checkpoints_thin(marks, count);
        size_t kept = 0;
        for (size_t i = 0; i < count; i++)
            if (!marks[i].redundant)
                marks[kept++] = marks[i];
        count = kept;
        assert_true(count <= 24 && marks[0].position == SYSTEM && marks[count - 1].position == end);
        for (size_t i = 1; i < count; i++) /* the worst edit is just before a checkpoint */
            assert_true(marks[i].gain <= end - marks[i].position + LONGEST_TURN);
    }
}

static void a_long_prompt_takes_only_checkpoints_that_will_stay(void **state) {
    (void)state;
    enum { CHUNK = 4096, END = 64 * CHUNK };
    uint32_t last = 0, taken = 0;
    for (uint32_t at = CHUNK; at < END; at += CHUNK) {
        assert_true(at - last <= END - at + CHUNK);
        if (mr_checkpoints_due(last, at, at + CHUNK, END))
            last = at, taken++;
    }
    assert_in_range(taken, 5, 7);
}

static void eviction_spares_what_is_long_recent_or_shared(void **state) {
    (void)state;
    const double usual = mr_checkpoints_score(MR_FOR_NEXT_TURN, 20000, 640 * MR_MIB, 10);
    assert_true(mr_checkpoints_score(MR_FOR_NEXT_TURN, 100, 126 * MR_MIB, 0) < usual);
    assert_true(mr_checkpoints_score(MR_FOR_NEXT_TURN, 20000, 640 * MR_MIB, 11) < usual);
    assert_true(mr_checkpoints_score(MR_FOR_EDITS, 20000, 640 * MR_MIB, 10) < usual);
    assert_true(mr_checkpoints_score(MR_FOR_SHARING, 20000, 640 * MR_MIB, 10) > usual);
}

/* ---- Pacing ---- */

typedef struct machine {
    double streaming, per_row, decode; /* seconds */
} machine;

/* A chunk streams the experts that its rows use, which soon is all of them. */
static double chunk_seconds(machine m, uint32_t rows) {
    return m.streaming * (1 - exp(-sqrt(rows) / 20)) + m.per_row * rows;
}

/* Reads a prompt beside answers. Returns the share of its own rate that it kept. */
static double read_beside_answers(machine m, mr_chunk_budget *pace, double *longest_gap) {
    enum { PREFILL = 8192, TOKENS = 8 * PREFILL };
    double total = 0;
    *longest_gap = 0;
    for (uint32_t left = TOKENS, rows; left; left -= rows) {
        rows = mr_even_chunk(left, mr_budget_chunk_rows(pace, PREFILL));
        const double seconds = noisy(chunk_seconds(m, rows));
        mr_budget_chunk_ran(pace, rows, PREFILL, seconds, false);
        *longest_gap = fmax(*longest_gap, seconds + m.decode);
        assert_true(pace->owed > 0);
        total += seconds;
        while (pace->owed > 0) {
            mr_budget_decode_ran(pace, m.decode);
            total += m.decode;
        }
    }
    return 8 * chunk_seconds(m, PREFILL) / total;
}

static void answers_get_their_tokens_and_the_prompt_half_its_rate(void **state) {
    (void)state;
    const machine fast[] = {{0.25, 6e-5, 0.006}, {0, 6e-5, 0.004}, {0.05, 4e-4, 0.02}},
                  slow = {2.5, 3e-4, 0.03};
    double gap;
    for (size_t i = 0; i < 3 * MR_COUNT(fast); i++) {
        mr_chunk_budget pace = {0};
        if (i % 3 == 2) /* it has read a short prompt before, */
            mr_budget_chunk_ran(&pace, 32, 8192, chunk_seconds(fast[i / 3], 32), false);
        if (i % 3) /* and a long one */
            mr_budget_chunk_ran(&pace, 8192, 8192, chunk_seconds(fast[i / 3], 8192), false);
        assert_at_most(0.5, read_beside_answers(fast[i / 3], &pace, &gap), "the prompt's share in case %zu",
                       i);
        assert_at_most(gap, 0.5, "the longest gap in case %zu", i);
    }
    mr_chunk_budget pace = {0};
    mr_budget_chunk_ran(&pace, 8192, 8192, chunk_seconds(slow, 8192), false);
    assert_at_most(0.5, read_beside_answers(slow, &pace, &gap),
                   "the prompt's share where both cannot be had");
}

static void short_prompts_cannot_starve_a_long_one(void **state) {
    (void)state;
    mr_chunk_budget pace = {0};
    assert_false(mr_budget_overtakes(&pace, 20000, 30000));
    double others = 0, oldest = 0;
    for (int turn = 0; turn < 1000; turn++) {
        const bool overtakes = mr_budget_overtakes(&pace, 500, 30000);
        assert_true(overtakes || turn > 0);
        mr_budget_chunk_ran(&pace, overtakes ? 500 : 8192, 8192, overtakes ? 0.1 : 0.7, overtakes);
        *(overtakes ? &others : &oldest) += overtakes ? 0.1 : 0.7;
    }
    assert_at_most(fabs(others - oldest), 2, "the difference between their shares");
}

/* ---- Drafts ---- */

typedef struct world {
    double row_cost, layer_cost, acceptance;
} world;

static double rate_with(world w, uint32_t drafts) {
    return (1 - pow(w.acceptance, drafts + 1)) / (1 - w.acceptance) /
           (1 + drafts * (w.row_cost + w.layer_cost));
}

/* One answer, drafted as the engine does it. Returns tokens in the time of a plain pass. */
static double decode(mr_spec_tuner *tuner, world w, uint32_t passes) {
    mr_spec_stats *odds = &tuner->stats;
    double tokens = 0, seconds = 0;
    for (uint32_t pass = 0; pass < passes; pass++) {
        mr_spec_probe probe = mr_tuner_probe(tuner);
        mr_proposal bid = {0};
        while (probe != MR_PROBE_PLAIN && bid.count < MR_MAX_DRAFTS) {
            if (!mr_spec_mtp_step_pays(odds, &bid, (bool[]){true}, 1, 1, MR_MAX_DRAFTS, bid.count)) {
                if (probe == MR_PROBE_NONE)
                    break;
                probe = MR_PROBE_NONE;
            }
            mr_proposal_add(&bid, mr_spec_rate_by_probability(odds, 0.7F)->value);
            mr_tuner_mtp_ran(tuner, 1, noisy(w.layer_cost));
        }
        mr_spec_allocate(odds, &bid, 1, 1, MR_MAX_DRAFTS, bid.count);
        bool right = true;
        for (uint32_t i = 0; i < MR_MIN(bid.count, bid.granted + 1) && right; i++) {
            right = uniform() < w.acceptance;
            mr_accept_rate_update(&odds->by_depth[i], right);
            mr_accept_rate_update(mr_spec_rate_by_probability(odds, 0.7F), right);
            tokens += right && i < bid.granted;
        }
        mr_tuner_pass_ran(tuner, 1 + bid.granted, noisy(1 + w.row_cost * bid.granted));
        tokens++;
        seconds += 1 + w.row_cost * bid.granted + w.layer_cost * bid.count;
    }
    return tokens / seconds;
}

static void the_draft_length_comes_near_the_best(void **state) {
    (void)state;
    const world worlds[] = {
        {0.1, 0.08, 0.85}, {0.35, 0.1, 0.85}, {0.1, 0.08, 0.5}, {0.8, 0.1, 0.6}, {0.03, 0.03, 0.95}};
    for (size_t i = 0; i < MR_COUNT(worlds); i++) {
        double best = 0;
        for (uint32_t drafts = 0; drafts <= MR_MAX_DRAFTS; drafts++)
            best = fmax(best, rate_with(worlds[i], drafts));
        mr_spec_tuner tuner = mr_tuner_start();
        decode(&tuner, worlds[i], 500);
        assert_at_most(0.95 * best, decode(&tuner, worlds[i], 20000), "the rate in world %zu", i);
    }
}

static void a_useless_layer_costs_little_and_is_given_another_chance(void **state) {
    (void)state;
    world w = {0.1, 0.1, 0};
    mr_spec_tuner tuner = mr_tuner_start();
    assert_at_most(0.97, decode(&tuner, w, 256), "the rate while it is found out");
    assert_at_most(0.99, decode(&tuner, w, 5000), "the rate afterwards");
    w.acceptance = 0.85;
    decode(&tuner, w, 1000);
    assert_at_most(0.9 * rate_with(w, 4), decode(&tuner, w, 2000), "the rate once it is useful");
}

static void rows_go_to_the_likeliest_drafts(void **state) {
    (void)state;
    const mr_spec_stats odds = mr_tuner_start().stats;
    mr_proposal bids[] = {{3, {0.9F, 0.8F, 0.7F}, 0}, {2, {0.85F, 0.1F}, 0}, {0}, {1, {0.2F}, 0}};
    mr_spec_allocate(&odds, bids, 4, 4, 3, 0);
    assert_true(bids[0].granted == 2 && bids[1].granted == 1 && bids[2].granted + bids[3].granted == 0);
    mr_spec_allocate(&odds, bids + 1, 3, 3, 5, 0);
    assert_true(bids[1].granted == 1 && bids[3].granted == 0);
}

static void the_better_form_of_the_rms_wins(void **state) {
    (void)state;
    mr_spec_stats odds = mr_tuner_start().stats;
    for (int joint_is_better = 1; joint_is_better >= 0; joint_is_better--) {
        uint32_t chosen = 0;
        for (int trial = 0; trial < 4000; trial++) {
            const double luck = uniform(); /* 79% against 73%, and mostly on the same tokens */
            const bool better = luck < 0.79, worse = luck < 0.70 || luck > 0.97;
            mr_spec_learn_rms(&odds, joint_is_better ? better : worse, joint_is_better ? worse : better);
            chosen += mr_spec_joint_rms(&odds) == joint_is_better;
        }
        assert_in_range(chosen, 3500, 3999);
    }
}

static void a_file_of_version_1_still_opens(void **state) {
    (void)state;
    mr_spec_stats odds = {0};
    assert_ok(mr_spec_stats_load(MR_SOURCE_DIR "/tests/engine/version1.drafts", &odds, &error));
    assert_true(odds.by_depth[6].value == 0.5F && odds.by_probability[7].trials == 20 &&
                odds.by_match[0].value == 0.75F);
    assert_true(odds.row_cost[6] == 0.125F && odds.mtp_cost == 0.0625F && mr_spec_joint_rms(&odds));
}

static void the_context_offers_its_best_match(void **state) {
    (void)state;
    static uint32_t table[4096];
    mr_prompt_lookup suffix = {.table = table, .mask = MR_COUNT(table) - 1};
    moraine_token tokens[200];
    for (int i = 0; i < 200; i++)
        tokens[i] = i;
    memcpy(tokens + 100, (moraine_token[]){28, 29, 30}, 3 * sizeof *tokens); /* a later but shorter match */
    memcpy(tokens + 110, tokens + 15, 80 * sizeof *tokens);
    assert_int_equal(mr_lookup_find(&suffix, tokens, 112).length, 0);
    assert_int_equal(mr_lookup_find(&suffix, tokens, 126).next, 31); /* asked for the first time here */
    for (uint32_t count = 127; count <= 190; count++) {
        mr_lookup_match match = mr_lookup_find(&suffix, tokens, count);
        assert_true(match.next == count - 95 && match.length == MR_MIN(count - 110, MR_LOOKUP_MAX_MATCH));
    }
    assert_int_equal(mr_lookup_find(&suffix, tokens, 191).length, 0);

    suffix.indexed = 20; /* an edit leaves entries that point past the end */
    memcpy(tokens + 20, (moraine_token[]){50, 51, 52}, 3 * sizeof *tokens);
    assert_int_equal(mr_lookup_find(&suffix, tokens, 23).length, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_prompt_is_cut_only_where_it_pays),
        cmocka_unit_test(an_edit_costs_about_its_distance_with_few_checkpoints),
        cmocka_unit_test(a_long_prompt_takes_only_checkpoints_that_will_stay),
        cmocka_unit_test(eviction_spares_what_is_long_recent_or_shared),
        cmocka_unit_test(answers_get_their_tokens_and_the_prompt_half_its_rate),
        cmocka_unit_test(short_prompts_cannot_starve_a_long_one),
        cmocka_unit_test(the_draft_length_comes_near_the_best),
        cmocka_unit_test(a_useless_layer_costs_little_and_is_given_another_chance),
        cmocka_unit_test(rows_go_to_the_likeliest_drafts),
        cmocka_unit_test(the_better_form_of_the_rms_wins),
        cmocka_unit_test(a_file_of_version_1_still_opens),
        cmocka_unit_test(the_context_offers_its_best_match),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
