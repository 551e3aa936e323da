/* The rules of the ranking, on a model small enough to follow on paper. */
#include "experts/policy/ranking.h"
#include "support/testing.h"

#include <math.h>

/* Layers 0 and 2 have small experts, layer 1 large ones. */
enum { LAYERS = 3, PER_LAYER = 8, EXPERTS = LAYERS * PER_LAYER, SMALL = 100, LARGE = 250, ROWS = 1000 };

static mr_ranking *new_ranking(void) {
    mr_ranking *ranking = NULL;
    assert_ok(mr_ranking_new(LAYERS, 0, PER_LAYER, 1, (uint32_t[]){SMALL, LARGE, SMALL}, &ranking, &error));
    return ranking;
}

/* Best first: 11, 23, 2, 5, 16, 9. */
static mr_ranking *taught_ranking(void) {
    mr_ranking *ranking = new_ranking();
    const uint32_t counts[EXPERTS] = {[2] = 550, [5] = 450, [9] = 100, [11] = 900, [16] = 300, [23] = 700};
    mr_ranking_observe_counts(ranking, counts, ROWS);
    return ranking;
}

static void assert_swap(mr_swap swap, uint32_t slot, uint32_t expert) {
    assert_int_equal(swap.slot, slot);
    assert_int_equal(swap.expert, expert);
}

static void layers_take_turns_until_there_are_picks(void **state) {
    (void)state;
    mr_ranking *ranking = new_ranking();
    uint32_t order[EXPERTS];
    mr_ranking_order(ranking, order);
    for (uint32_t i = 0; i < EXPERTS; i++) {
        assert_int_equal(order[i], i % LAYERS * PER_LAYER + i / LAYERS);
        assert_float_equal(mr_ranking_probability(ranking, i), 1.0 / PER_LAYER, 1e-6);
    }
    mr_vram_slot slots[] = {{.bytes = SMALL, .expert = 7}, {.bytes = LARGE, .expert = MR_NO_EXPERT}};
    mr_swap swaps[2];
    assert_int_equal(mr_ranking_choose(ranking, slots, 2, UINT64_MAX, swaps), 1);
    assert_swap(swaps[0], 1, 8);
    mr_ranking_free(ranking);
}

static void counts_give_probabilities_and_an_order(void **state) {
    (void)state;
    mr_ranking *ranking = taught_ranking();
    uint32_t order[EXPERTS];
    mr_ranking_order(ranking, order);
    assert_memory_equal(order, ((uint32_t[]){11, 23, 2, 5, 16, 9, 0}), 7 * sizeof *order);
    assert_float_equal(mr_ranking_probability(ranking, 11), 0.9, 0.02);
    mr_ranking_free(ranking);
}

static void probabilities_stay_sound_over_many_passes(void **state) {
    (void)state;
    mr_ranking *ranking = new_ranking();
    const uint16_t picks[LAYERS][2] = {{0, 1}, {4, 4}, {7, 3}};
    for (int pass = 0; pass < 100000; pass++)
        mr_ranking_observe_picks(ranking, (const uint16_t *)picks, 2);
    assert_true(fabsf(mr_ranking_probability(ranking, 1) - 0.5f) < 0.02f);
    assert_true(fabsf(mr_ranking_probability(ranking, 12) - 1) < 0.02f);
    assert_true(mr_ranking_probability(ranking, 2) < 0.01f);
    mr_ranking_free(ranking);
}

static void slots_take_the_best_of_their_own_size(void **state) {
    (void)state;
    mr_ranking *ranking = taught_ranking();
    mr_vram_slot slots[] = {{.bytes = SMALL, .expert = 16},
                            {.bytes = SMALL, .expert = MR_NO_EXPERT},
                            {.bytes = LARGE, .expert = 9},
                            {.bytes = LARGE + 1, .expert = MR_NO_EXPERT}};
    mr_swap swaps[4];
    assert_int_equal(mr_ranking_choose(ranking, slots, 4, UINT64_MAX, swaps), 3);
    assert_swap(swaps[0], 2, 11);
    assert_swap(swaps[1], 1, 23);
    assert_swap(swaps[2], 0, 2);

    assert_int_equal(mr_ranking_choose(ranking, slots, 4, LARGE + SMALL, swaps), 2);
    assert_int_equal(mr_ranking_choose(ranking, slots, 4, LARGE - 1, swaps), 2);
    assert_swap(swaps[0], 1, 23);
    assert_int_equal(mr_ranking_choose(ranking, slots, 4, SMALL - 1, swaps), 0);
    mr_ranking_free(ranking);
}

static void locked_slots_stay_and_their_experts_count_as_cached(void **state) {
    (void)state;
    mr_ranking *ranking = taught_ranking();
    mr_vram_slot slots[] = {{.bytes = SMALL, .expert = 23, .locked = true},
                            {.bytes = SMALL, .expert = MR_NO_EXPERT, .locked = true},
                            {.bytes = LARGE, .expert = 8, .locked = true},
                            {.bytes = SMALL, .expert = 0}};
    mr_swap swaps[4];
    assert_int_equal(mr_ranking_choose(ranking, slots, 4, UINT64_MAX, swaps), 1);
    assert_swap(swaps[0], 3, 2);
    mr_ranking_free(ranking);
}

static void a_lead_within_the_noise_is_no_reason_to_swap(void **state) {
    (void)state;
    mr_ranking *ranking = new_ranking();
    mr_ranking_observe_counts(ranking, (uint32_t[EXPERTS]){[0] = 400, [1] = 410, [2] = 190}, ROWS);
    mr_vram_slot slot = {.bytes = SMALL, .expert = 0};
    mr_swap swap;
    assert_int_equal(mr_ranking_choose(ranking, &slot, 1, UINT64_MAX, &swap), 0);
    slot.expert = 2;
    assert_int_equal(mr_ranking_choose(ranking, &slot, 1, UINT64_MAX, &swap), 1);
    mr_ranking_free(ranking);
}

static void spare_slots_stay_empty(void **state) {
    (void)state;
    mr_ranking *ranking = taught_ranking();
    mr_vram_slot slots[3 * PER_LAYER];
    for (int i = 0; i < 3 * PER_LAYER; i++)
        slots[i] = (mr_vram_slot){.bytes = LARGE, .expert = i == 0 ? 8 : MR_NO_EXPERT};
    mr_swap swaps[3 * PER_LAYER];
    assert_int_equal(mr_ranking_choose(ranking, slots, 3 * PER_LAYER, UINT64_MAX, swaps), PER_LAYER - 1);
    for (int i = 0; i < PER_LAYER - 1; i++)
        assert_int_not_equal(swaps[i].slot, 0);
    mr_ranking_free(ranking);
}

static void an_import_restores_the_order(void **state) {
    (void)state;
    mr_ranking *taught = taught_ranking(), *fresh = new_ranking();
    float probabilities[EXPERTS], tokens;
    mr_ranking_export(fresh, probabilities, &tokens);
    assert_true(tokens == 0 && probabilities[0] == 1.f / PER_LAYER);
    mr_ranking_export(taught, probabilities, &tokens);
    assert_float_equal(tokens, ROWS, 20);
    assert_float_equal(probabilities[23], 0.7, 1e-4);

    mr_ranking_import(fresh, probabilities, tokens);
    uint32_t expected[EXPERTS], order[EXPERTS];
    mr_ranking_order(taught, expected);
    mr_ranking_order(fresh, order);
    assert_memory_equal(order, expected, sizeof order);
    mr_ranking_free(taught);
    mr_ranking_free(fresh);
}

/* Of the last layer, as an MTP layer. */
enum { FIRST = (LAYERS - 1) * PER_LAYER, FAVOURITE = FIRST + 6 };

static mr_ranking *drafting_ranking(void) {
    mr_ranking *ranking = NULL;
    assert_ok(
        mr_ranking_new(LAYERS - 1, 1, PER_LAYER, 1, (uint32_t[]){SMALL, SMALL, LARGE}, &ranking, &error));
    return ranking;
}

static void the_mtp_layer_learns_from_drafts_alone_and_keeps_its_turn(void **state) {
    (void)state;
    mr_ranking *ranking = drafting_ranking();
    for (int token = 0; token < 200; token++) {
        mr_ranking_observe_picks(ranking, (uint16_t[]){(uint16_t)(token % 2), 3}, 1);
        float before = mr_ranking_probability(ranking, 0);
        if (token % 4 == 0)
            mr_ranking_observe_drafts(ranking, (uint16_t[]){FAVOURITE - FIRST}, 1);
        assert_true(mr_ranking_probability(ranking, 0) == before);
    }
    assert_float_equal(mr_ranking_probability(ranking, FAVOURITE), 0.25, 0.05);
    mr_ranking_observe_counts(ranking, (uint32_t[FIRST]){10 * ROWS, [PER_LAYER] = 10 * ROWS}, 10 * ROWS);
    assert_float_equal(mr_ranking_probability(ranking, FAVOURITE), 0.25, 0.05);

    uint32_t order[EXPERTS];
    mr_ranking_order(ranking, order);
    assert_int_equal(order[LAYERS - 1], FAVOURITE);
    for (uint32_t i = 0; i < EXPERTS; i++)
        assert_int_equal(order[i] >= FIRST, i % LAYERS == LAYERS - 1);
    mr_ranking_free(ranking);
}

static void assert_drafts_teach_it(mr_ranking *ranking, int drafts) {
    for (int token = 0; token < drafts; token++) {
        mr_ranking_observe_drafts(ranking, (uint16_t[]){FAVOURITE - FIRST}, 1);
        mr_ranking_observe_picks(ranking, (uint16_t[]){0, 0}, 1);
    }
    mr_swap swap;
    assert_int_equal(
        mr_ranking_choose(ranking, &(mr_vram_slot){.bytes = LARGE, .expert = FIRST}, 1, UINT64_MAX, &swap),
        1);
    assert_swap(swap, 0, FAVOURITE);
    mr_ranking_free(ranking);
}

static void a_long_prompt_does_not_harden_the_guess_about_the_mtp_layer(void **state) {
    (void)state;
    enum { PROMPT = 25 * ROWS };
    mr_ranking *ranking = drafting_ranking(), *restarted = drafting_ranking();
    mr_ranking_observe_counts(ranking, (uint32_t[FIRST]){PROMPT, [PER_LAYER] = PROMPT}, PROMPT);
    float probabilities[EXPERTS], tokens;
    mr_ranking_export(ranking, probabilities, &tokens);
    mr_ranking_import(restarted, probabilities, tokens);
    assert_drafts_teach_it(ranking, 2);
    assert_drafts_teach_it(restarted, 6);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(layers_take_turns_until_there_are_picks),
        cmocka_unit_test(counts_give_probabilities_and_an_order),
        cmocka_unit_test(probabilities_stay_sound_over_many_passes),
        cmocka_unit_test(slots_take_the_best_of_their_own_size),
        cmocka_unit_test(locked_slots_stay_and_their_experts_count_as_cached),
        cmocka_unit_test(a_lead_within_the_noise_is_no_reason_to_swap),
        cmocka_unit_test(spare_slots_stay_empty),
        cmocka_unit_test(an_import_restores_the_order),
        cmocka_unit_test(the_mtp_layer_learns_from_drafts_alone_and_keeps_its_turn),
        cmocka_unit_test(a_long_prompt_does_not_harden_the_guess_about_the_mtp_layer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
