/* The estimate of how a release fits a PC, and the recommendation that follows from it. */
#include "base/numbers.h"
#include "hub/fit.h"
#include "support/testing.h"

#define AMPLE (1000 * MR_GIB)

/* What a plan may use of a desktop PC with this much installed. */
static mr_capacity desktop(uint64_t vram_gib, uint64_t ram_gib) {
    return (mr_capacity){vram_gib ? vram_gib * MR_GIB - 1750 * MR_MIB : 0,
                         ram_gib * MR_GIB - 2 * MR_GIB - MR_MAX(ram_gib * MR_GIB / 12, 2 * MR_GIB), AMPLE,
                         false};
}

static mr_fit estimate(const char *name, mr_capacity capacity) {
    const mr_catalog catalog = mr_catalog_builtin();
    const mr_release *release = mr_catalog_find(&catalog, name);
    assert_non_null(release);
    return mr_fit_estimate(release, mr_release_bytes(release), capacity);
}

/* `held` needs no download. */
static const char *recommend(mr_capacity capacity, const char *held) {
    const mr_catalog catalog = mr_catalog_builtin();
    mr_fit *fits = allocate(catalog.count, sizeof *fits);
    for (size_t i = 0; i < catalog.count; i++) {
        const mr_release *release = &catalog.releases[i];
        fits[i] = mr_fit_estimate(
            release, release == mr_catalog_find(&catalog, held) ? 0 : mr_release_bytes(release), capacity);
    }
    const mr_release *best = mr_fit_recommend(&catalog, fits);
    free(fits);
    return best ? best->name : "nothing";
}

static void usual_pcs_get_the_largest_release_that_stays_in_memory(void **state) {
    (void)state;
    assert_string_equal(recommend(desktop(8, 32), ""), "coder-iq1_m");
    assert_string_equal(recommend(desktop(16, 32), ""), "q2_0");
    assert_string_equal(recommend(desktop(12, 64), ""), "iq3_s");
    assert_string_equal(recommend(desktop(24, 96), ""), "ud-q4_k_xl");
    assert_string_equal(recommend(desktop(0, 64), ""), "iq3_xxs");
}

static void small_pcs_get_the_smallest_or_nothing(void **state) {
    (void)state;
    assert_string_equal(recommend(desktop(12, 16), ""), "qwen3.6-35b-a3b-ud-q4_k_xl");
    assert_string_equal(recommend(desktop(0, 32), ""), "qwen3.6-35b-a3b-ud-q4_k_xl");
    assert_string_equal(recommend(desktop(0, 6), ""), "nothing");
}

static void a_release_that_keeps_the_gpu_is_preferred(void **state) {
    (void)state;
    const mr_capacity capacity = {.vram = 9 * MR_GIB / 2, .ram = 120 * MR_GIB, .disk = AMPLE};
    assert_false(estimate("iq3_s", capacity).on_gpu);
    assert_true(estimate(recommend(capacity, ""), capacity).on_gpu);
}

static void the_disk_must_hold_what_is_missing(void **state) {
    (void)state;
    mr_capacity capacity = desktop(24, 96);
    capacity.disk = 70000000000;
    assert_int_equal(estimate("iq2_xs", capacity).disk_short,
                     68026093024 + 1907151936 + 907543008 - capacity.disk);
    assert_string_equal(recommend(capacity, ""), "q2_0");
    capacity.disk = 0;
    assert_string_equal(recommend(capacity, ""), "nothing");
    assert_string_equal(recommend(capacity, "iq3_s"), "iq3_s");
}

static void each_tier_is_reached(void **state) {
    (void)state;
    assert_int_equal(estimate("q2_0", desktop(48, 16)).tier, MR_FIT_VRAM);
    assert_int_equal(estimate("q2_0", desktop(12, 64)).tier, MR_FIT_RAM);
    assert_int_equal(estimate("q2_0", desktop(12, 16)).tier, MR_FIT_SSD);
    assert_int_equal(estimate("q2_0", desktop(12, 5)).tier, MR_FIT_NONE);
    assert_int_equal(mr_fit_estimate(&(mr_release){0}, 1, desktop(12, 64)).tier, MR_FIT_UNKNOWN);
}

static void more_memory_never_makes_it_worse(void **state) {
    (void)state;
    for (uint64_t vram = 2; vram < 64; vram++) {
        for (uint64_t ram = 4; ram < 64; ram++) {
            mr_capacity capacity = desktop(vram, ram);
            mr_fit fit = estimate("iq3_s", capacity);
            assert_true(fit.in_vram <= capacity.vram &&
                        50292326400 <= fit.in_vram + fit.on_ssd + capacity.ram);
            assert_true(estimate("iq3_s", desktop(vram + 1, ram)).on_ssd <= fit.on_ssd);
            assert_true(estimate("iq3_s", desktop(vram, ram + 1)).on_ssd <= fit.on_ssd);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(usual_pcs_get_the_largest_release_that_stays_in_memory),
        cmocka_unit_test(small_pcs_get_the_smallest_or_nothing),
        cmocka_unit_test(a_release_that_keeps_the_gpu_is_preferred),
        cmocka_unit_test(the_disk_must_hold_what_is_missing),
        cmocka_unit_test(each_tier_is_reached),
        cmocka_unit_test(more_memory_never_makes_it_worse),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
