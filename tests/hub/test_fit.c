/* The recommendation that follows from how the releases fit. tests/cli/test_plans.py has it on real plans. */
#include "hub/fit.h"
#include "support/testing.h"

/* `odd` fits as `odd_fit` says, and all others as `fit` does. */
static const char *recommend(mr_fit fit, const char *odd, mr_fit odd_fit) {
    const mr_catalog catalog = mr_catalog_builtin();
    mr_fit *fits = allocate(catalog.count, sizeof *fits);
    for (size_t i = 0; i < catalog.count; i++)
        fits[i] = &catalog.releases[i] == mr_catalog_find(&catalog, odd) ? odd_fit : fit;
    const mr_release *best = mr_fit_recommend(&catalog, fits);
    free(fits);
    return best ? best->name : "nothing";
}

static const mr_fit in_ram = {.tier = MR_FIT_RAM, .on_gpu = true},
                    in_vram = {.tier = MR_FIT_VRAM, .on_gpu = true};

static void more_than_three_bits_are_recommended_only_in_vram(void **state) {
    (void)state;
    assert_string_equal(recommend(in_ram, "", in_ram), "iq3_s");
    assert_string_equal(recommend(in_ram, "ud-iq4_xs", in_vram), "ud-iq4_xs");
    assert_string_equal(recommend(in_vram, "", in_vram), "ud-q4_k_xl");
}

static void the_gpu_and_then_memory_come_before_size(void **state) {
    (void)state;
    const mr_fit on_ssd = {.tier = MR_FIT_SSD, .on_gpu = true, .ram_short = 1};
    assert_string_equal(recommend((mr_fit){.tier = MR_FIT_RAM}, "q2_0", on_ssd), "q2_0");
    assert_string_equal(recommend(on_ssd, "q2_0", in_ram), "q2_0");
    assert_string_equal(recommend((mr_fit){.tier = MR_FIT_NONE}, "swift-q2_0", in_vram), "nothing");
}

static void the_disk_must_hold_what_is_missing(void **state) {
    (void)state;
    const mr_fit no_room = {.tier = MR_FIT_VRAM, .on_gpu = true, .disk_short = 1};
    assert_string_equal(recommend(no_room, "", no_room), "nothing");
    assert_string_equal(recommend(no_room, "iq2_xs", in_ram), "iq2_xs");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(more_than_three_bits_are_recommended_only_in_vram),
        cmocka_unit_test(the_gpu_and_then_memory_come_before_size),
        cmocka_unit_test(the_disk_must_hold_what_is_missing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
