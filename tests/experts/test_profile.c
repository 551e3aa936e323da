/* The expert profile. version1.profile must load for as long as Moraine exists. */
#include "base/os.h"
#include "experts/policy/profile.h"
#include "support/scratch.h"
#include "support/testing.h"

#include <math.h>
#include <string.h>

#define FIXTURE MR_SOURCE_DIR "/tests/experts/version1.profile"
#define FINGERPRINT 0x0123456789abcdef

enum { EXPERTS = 6, FILE_BYTES = 80, VERSION_AT = 8 };

static float fixture_probabilities[EXPERTS] = {0, 0.015625f, 0.25f, 0.5f, 0.75f, 1};
static const mr_expert_profile FIXTURE_PROFILE = {.fingerprint = FINGERPRINT,
                                                  .experts = EXPERTS,
                                                  .probabilities = fixture_probabilities,
                                                  .tokens = 4352,
                                                  .rates = {0x1p-35f, 0x1p-36f, 0x1p-38f, 8, 6}};

static void read_whole(const char *path, uint8_t bytes[FILE_BYTES]) {
    mr_file file;
    assert_ok(mr_file_open(&file, path, &error));
    assert_int_equal(file.size, FILE_BYTES);
    memcpy(bytes, file.data, FILE_BYTES);
    mr_file_close(&file);
}

static void assert_loads(const char *path) {
    float probabilities[EXPERTS];
    mr_expert_profile profile = {
        .fingerprint = FINGERPRINT, .experts = EXPERTS, .probabilities = probabilities};
    bool found = false;
    assert_ok(mr_expert_profile_load(path, &profile, &found, &error));
    assert_true(found);
    assert_true(profile.tokens == FIXTURE_PROFILE.tokens);
    assert_memory_equal(&profile.rates, &FIXTURE_PROFILE.rates, sizeof profile.rates);
    assert_memory_equal(probabilities, fixture_probabilities, sizeof probabilities);
}

static void assert_refused(const char *path, uint64_t fingerprint, uint32_t experts, const char *words) {
    float probabilities[EXPERTS] = {0};
    mr_expert_profile profile = {
        .fingerprint = fingerprint, .experts = experts, .probabilities = probabilities};
    bool found = true;
    moraine_error error;
    assert_int_not_equal(mr_expert_profile_load(path, &profile, &found, &error), MORAINE_OK);
    if (!strstr(error.message, path) || !strstr(error.message, words))
        fail_with("\"%s\" lacks the path or \"%s\"", error.message, words);
    assert_false(found);
    assert_true(profile.tokens == 0 && probabilities[EXPERTS - 2] == 0);
}

static void version_1_loads(void **state) {
    (void)state;
    assert_loads(FIXTURE);
}

static void a_profile_outlives_a_change_of_mtp_layer(void **state) {
    (void)state;
    enum { LAYER = 2 };
    for (uint32_t round = 0; round < 4; round++) { /* removed or added, and as large as a layer or as two */
        const uint32_t experts = round % 2 ? EXPERTS + LAYER : EXPERTS - LAYER;
        float probabilities[EXPERTS + LAYER] = {0};
        mr_expert_profile profile = {.fingerprint = FINGERPRINT,
                                     .experts = experts,
                                     .probabilities = probabilities,
                                     .per_layer = LAYER >> round / 2};
        bool found = false;
        assert_ok(mr_expert_profile_load(FIXTURE, &profile, &found, &error));
        assert_true(found && profile.experts == experts && profile.tokens == FIXTURE_PROFILE.tokens);
        for (uint32_t e = 0; e < EXPERTS + LAYER; e++)
            assert_true(probabilities[e] == (e < experts && e < EXPERTS ? fixture_probabilities[e] : 0));
    }
}

static void saving_creates_folders_and_replaces_the_file(void **state) {
    (void)state;
    const char *path = scratch_path("state/profiles/a.profile");
    mr_expert_profile earlier = FIXTURE_PROFILE;
    earlier.tokens = 1;
    assert_ok(mr_expert_profile_save(path, &earlier, &error));
    assert_ok(mr_expert_profile_save(path, &FIXTURE_PROFILE, &error));
    assert_loads(path);
}

static void a_missing_file_is_no_failure(void **state) {
    (void)state;
    mr_expert_profile profile = {.experts = EXPERTS};
    bool found = true;
    assert_ok(mr_expert_profile_load(scratch_path("none/none"), &profile, &found, &error));
    assert_false(found);
}

static void every_changed_byte_and_every_cut_is_noticed(void **state) {
    (void)state;
    uint8_t bytes[FILE_BYTES];
    read_whole(FIXTURE, bytes);
    for (size_t i = 0; i < FILE_BYTES; i++) {
        assert_refused(scratch_write("cut", bytes, i), FINGERPRINT, EXPERTS,
                       i < 12 ? "not a profile" : "has 80");
        bytes[i] ^= 0x10;
        const char *words = i < VERSION_AT ? "not a profile" : i < 12 ? "version" : "checksum";
        assert_refused(scratch_write("changed", bytes, FILE_BYTES), FINGERPRINT, EXPERTS, words);
        bytes[i] ^= 0x10;
    }
    assert_ok(mr_expert_profile_save(scratch_path("changed"), &FIXTURE_PROFILE, &error));
    assert_loads(scratch_path("changed"));
}

static void impossible_numbers_are_refused(void **state) {
    (void)state;
    const float values[] = {NAN, -0.5f, 1.5f};
    for (int i = 0; i < 3; i++) {
        mr_expert_profile profile = FIXTURE_PROFILE;
        profile.probabilities = (float[EXPERTS]){1, 1, 1, 1, 1, values[i]};
        assert_ok(mr_expert_profile_save(scratch_path("odd"), &profile, &error));
        assert_refused(scratch_path("odd"), FINGERPRINT, EXPERTS, "impossible");
    }
}

static void another_models_profile_is_refused(void **state) {
    (void)state;
    assert_refused(FIXTURE, FINGERPRINT + 1, EXPERTS, "another model");
    assert_refused(FIXTURE, FINGERPRINT, EXPERTS - 1, "a profile of this model has 76");
}

static void a_newer_file_is_left_alone(void **state) {
    (void)state;
    uint8_t newer[FILE_BYTES], after[FILE_BYTES];
    read_whole(FIXTURE, newer);
    newer[VERSION_AT] = 2;
    const char *path = scratch_write("newer", newer, FILE_BYTES);
    assert_refused(path, FINGERPRINT, EXPERTS, "version 2");
    assert_int_equal(mr_expert_profile_save(path, &FIXTURE_PROFILE, NULL), MORAINE_ERROR_UNSUPPORTED);
    read_whole(path, after);
    assert_memory_equal(after, newer, FILE_BYTES);
}

static void a_path_that_cannot_be_written_is_named(void **state) {
    (void)state;
    scratch_write("file", "", 0);
    moraine_error error;
    assert_int_equal(mr_expert_profile_save(scratch_path("file/a.profile"), &FIXTURE_PROFILE, &error),
                     MORAINE_ERROR_IO);
    assert_non_null(strstr(error.message, "file/a.profile"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(version_1_loads),
        cmocka_unit_test(a_profile_outlives_a_change_of_mtp_layer),
        cmocka_unit_test(saving_creates_folders_and_replaces_the_file),
        cmocka_unit_test(a_missing_file_is_no_failure),
        cmocka_unit_test(every_changed_byte_and_every_cut_is_noticed),
        cmocka_unit_test(impossible_numbers_are_refused),
        cmocka_unit_test(another_models_profile_is_refused),
        cmocka_unit_test(a_newer_file_is_left_alone),
        cmocka_unit_test(a_path_that_cannot_be_written_is_named),
    };
    return cmocka_run_group_tests(tests, scratch_create, scratch_remove);
}
