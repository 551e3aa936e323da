/* Where checkpoints are taken and which are kept, for made-up conversations. */
#include "base/numbers.h"
#include "prefix_cache/checkpoints.h"
#include "support/random.h"
#include "support/testing.h"

static uint64_t seed = 1;

static double uniform(void) {
    return (double)(random_bits(&seed) >> 11) * 0x1p-53;
}

enum { TURN = 1, THINK = 2 };

static void assert_positions(const moraine_token *prompt, uint32_t count, uint32_t start, uint32_t known,
                             mr_checkpoint_positions expected) {
    mr_checkpoint_positions positions =
        mr_checkpoints_plan((mr_boundary_tokens){TURN, THINK}, prompt, count, start, known);
    assert_memory_equal(&positions, &expected, sizeof positions);
}

static void a_prompt_gets_checkpoints_only_where_it_pays(void **state) {
    (void)state;
    static const moraine_token prompt[3000] = {
        [0] = TURN, [1000] = TURN, [2000] = TURN, [2990] = TURN, [2996] = THINK};
    assert_positions(prompt, 3000, 0, 0, (mr_checkpoint_positions){1000, 0, 2996});
    assert_positions(prompt, 3000, 0, 600, (mr_checkpoint_positions){1000, 512, 2996}); /* whole pages */
    assert_positions(prompt, 3000, 1000, 2050, (mr_checkpoint_positions){0, 2048, 2996});
    assert_positions(prompt, 3000, 1000, 2000,
                     (mr_checkpoint_positions){0, 1792, 2996}); /* the message may go on */
    assert_positions(prompt, 3000, 0, 1100,
                     (mr_checkpoint_positions){1000, 0, 2996}); /* too near the system prompt's end */
    assert_positions(prompt, 3000, 1000, 2010,
                     (mr_checkpoint_positions){0, 2000, 2996}); /* moved back to its turn's start */
    assert_positions(prompt, 3000, 2500, 2600, (mr_checkpoint_positions){0, 0, 2996});
    assert_positions(prompt, 3000, 900, 3000, (mr_checkpoint_positions){0, 0, 2996});
    assert_positions(prompt, 1003, 0, 0,
                     (mr_checkpoint_positions){0, 0, 1002}); /* one message, and no thought */
    assert_positions(prompt, 1, 0, 0, (mr_checkpoint_positions){0});
    assert_int_equal(mr_checkpoints_next((mr_checkpoint_positions){1000, 600, 2996}, 600, 3000), 1000);
    assert_int_equal(mr_checkpoints_next((mr_checkpoint_positions){1000, 600, 2996}, 2996, 3000), 3000);
}

static void an_edit_costs_about_its_distance_with_few_checkpoints(void **state) {
    (void)state;
    enum { SYSTEM = 5000, LONGEST_TURN = 600 };
    mr_checkpoint_ref refs[64] = {{.position = SYSTEM, .purpose = MR_FOR_SHARING}};
    size_t count = 1;
    for (uint32_t end = SYSTEM; end < 260000;) {
        end += 1 + (uint32_t)(uniform() * LONGEST_TURN);
        refs[count++] = (mr_checkpoint_ref){.position = end};
        mr_checkpoints_thin(refs, count);
        size_t kept = 0;
        for (size_t i = 0; i < count; i++)
            if (!refs[i].redundant)
                refs[kept++] = refs[i];
        count = kept;
        assert_true(count <= 24 && refs[0].position == SYSTEM && refs[count - 1].position == end);
        for (size_t i = 1; i < count; i++) /* the worst edit is just before a checkpoint */
            assert_true(refs[i].gain <= end - refs[i].position + LONGEST_TURN);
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

static void a_gpu_cuts_only_a_long_raw_prompt_at_its_last_page(void **state) {
    (void)state;
    const uint32_t cases[][4] = {/* start, tail, on a GPU, the cut */
                                 {0, 511, false, 256},
                                 {0, 511, true, 0},
                                 {0, 1100, true, 1024},
                                 {512, 1100, true, 0}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        mr_checkpoint_positions positions = {.tail = cases[i][1]};
        mr_checkpoints_add_page(&positions, cases[i][0], cases[i][2]);
        assert_int_equal(positions.fork, cases[i][3]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_gpu_cuts_only_a_long_raw_prompt_at_its_last_page),
        cmocka_unit_test(a_prompt_gets_checkpoints_only_where_it_pays),
        cmocka_unit_test(an_edit_costs_about_its_distance_with_few_checkpoints),
        cmocka_unit_test(a_long_prompt_takes_only_checkpoints_that_will_stay),
        cmocka_unit_test(eviction_spares_what_is_long_recent_or_shared),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
