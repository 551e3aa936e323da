/* Each fuzz target takes its seeds, which include what fuzzing has found, and then the same mutations of them
 * every time. An argument names the one target to run. */
#include "base/hash.h"
#include "fuzz.h"
#include "support/scratch.h"
#include "support/testing.h"

static void test_target(void **state) {
    const fuzz_target *target = *state;
    fuzz_seeds seeds = seeds_of(target);
    mr_buffer input = {0};
    for (size_t i = 0; i < seeds.count + target->mutations; i++) {
        input.length = 0;
        mr_buffer_append(&input, mr_buffer_text(&seeds.items[i % seeds.count]));
        if (i >= seeds.count)
            mutate(&input, &seeds, mr_random_at(0, i));
        fuzz_run(target, mr_buffer_text(&input));
    }
    mr_buffer_free(&input);
    seeds_free(&seeds);
}

int main(int argc, char **argv) {
    struct CMUnitTest tests[8];
    for (size_t i = 0; i < MR_COUNT(tests); i++)
        tests[i] = (struct CMUnitTest){.name = fuzz_targets[i]->name,
                                       .test_func = test_target,
                                       .initial_state = (void *)fuzz_targets[i]};
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, scratch_create, scratch_remove);
}
