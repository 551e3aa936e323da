/* Dequantisation of each number format. */
#include "base/numbers.h"
#include "base/os.h"
#include "format/quant.h"
#include "support/golden.h"
#include "support/testing.h"

#include <math.h>
#include <string.h>

static uint32_t number(json_object *object, const char *key) {
    return (uint32_t)json_object_get_int(golden_field(object, key));
}

static void check_type(json_object *golden, const mr_file *blocks) {
    mr_type type = (mr_type)number(golden, "type_id");
    const mr_type_info *info = mr_type_describe(type);
    assert_non_null(info);
    assert_string_equal(info->name, json_object_get_string(golden_field(golden, "type")));
    assert_int_equal(info->block_values, number(golden, "block_values"));

    size_t count, bytes = (size_t)number(golden, "blocks") * number(golden, "block_bytes");
    float *expected = golden_floats(golden_field(golden, "values"), &count);
    assert_int_equal(mr_type_bytes(type, count), bytes);
    uint8_t *unaligned = allocate(bytes + 1, 1);
    memcpy(unaligned + 1, blocks->data + number(golden, "byte_offset"), bytes);
    float *got = allocate(count, sizeof *got);
    mr_dequantize(type, unaligned + 1, count, got);
    for (size_t i = 0; i < count; i++)
        if (got[i] != expected[i] || !signbit(got[i]) != !signbit(expected[i]))
            fail_with("%s: value %zu is %a, not %a", info->name, i, got[i], expected[i]);
    free(got);
    free(unaligned);
    free(expected);
}

static void every_type_gives_the_golden_bits(void **state) {
    (void)state;
    mr_file blocks;
    assert_ok(mr_file_open(&blocks, MR_SOURCE_DIR "/tests/golden/quants.bin", &error));
    json_object *cases = golden_load("quants");
    size_t known = 0;
    for (uint32_t id = 0; id < 256; id++)
        known += mr_type_describe(id) != NULL;
    assert_int_equal(json_object_array_length(cases), known);
    for (size_t i = 0; i < known; i++)
        check_type(json_object_array_get_idx(cases, i), &blocks);
    json_object_put(cases);
    mr_file_close(&blocks);
}

/* By the definition. The code of infinity gives 65536, the next step after the largest half. */
static float half_value(uint32_t code) {
    int exponent = (int)(code >> 10);
    return exponent ? ldexpf((float)(1024 + code % 1024), exponent - 25) : ldexpf((float)code, -24);
}

static void halves_round_to_nearest_even(void **state) {
    (void)state;
    for (uint16_t code = 0; code < 0x7c00; code++) {
        float value = half_value(code), middle = (value + half_value(code + 1U)) / 2;
        assert_true(mr_f16_to_f32(code) == value && mr_f16_to_f32(code | 0x8000) == -value);
        assert_int_equal(mr_f32_to_f16(value), code);
        assert_int_equal(mr_f32_to_f16(-value), code | 0x8000);
        assert_int_equal(mr_f32_to_f16(nextafterf(middle, 0)), code);
        assert_int_equal(mr_f32_to_f16(middle), code + code % 2);
        assert_int_equal(mr_f32_to_f16(nextafterf(middle, INFINITY)), code + 1);
    }
}

static void halves_keep_special_values(void **state) {
    (void)state;
    assert_true(signbit(mr_f16_to_f32(0x8000)));
    assert_true(mr_f16_to_f32(0xfc00) == -INFINITY);
    assert_true(isnan(mr_f16_to_f32(0x7c01)));
    assert_true(isnan(mr_f16_to_f32(mr_f32_to_f16(NAN))));
    assert_int_equal(mr_f32_to_f16(1e30F), 0x7c00);
    assert_int_equal(mr_f32_to_f16(-INFINITY), 0xfc00);
    assert_int_equal(mr_f32_to_f16(-1e-40F), 0x8000);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_type_gives_the_golden_bits),
        cmocka_unit_test(halves_round_to_nearest_even),
        cmocka_unit_test(halves_keep_special_values),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
