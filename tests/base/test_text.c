/* Base64 and text search. */
#include "base/base64.h"
#include "base/numbers.h"
#include "support/contains.h"

static void base64_has_the_known_values(void **state) {
    (void)state;
    static const char *const pairs[][2] = {{"", ""},        {"f", "Zg=="},        {"fo", "Zm8="},
                                           {"foo", "Zm9v"}, {"foob", "Zm9vYg=="}, {"\xfb\xff\xbf", "+/+/"}};
    for (size_t i = 0; i < MR_COUNT(pairs); i++) {
        mr_buffer coded = {0}, plain = {0};
        mr_base64_encode(mr_text_of(pairs[i][0]), &coded);
        assert_true(mr_text_is(mr_buffer_text(&coded), pairs[i][1]));
        assert_true(mr_base64_decode(mr_text_of(pairs[i][1]), &plain));
        assert_true(mr_text_is(mr_buffer_text(&plain), pairs[i][0]));
        mr_buffer_free(&coded);
        mr_buffer_free(&plain);
    }
}

static void base64_keeps_long_input(void **state) {
    (void)state;
    char bytes[5000];
    for (size_t i = 0; i < sizeof bytes; i++)
        bytes[i] = (char)(i * i >> 3);
    mr_buffer coded = {0}, plain = {0};
    mr_base64_encode((mr_text){bytes, sizeof bytes}, &coded);
    assert_true(mr_base64_decode(mr_buffer_text(&coded), &plain));
    assert_true(mr_text_equal(mr_buffer_text(&plain), (mr_text){bytes, sizeof bytes}));
    mr_buffer_free(&coded);
    mr_buffer_free(&plain);
}

static void what_is_not_base64_leaves_nothing(void **state) {
    (void)state;
    mr_buffer plain = {0};
    assert_true(mr_base64_decode(mr_text_of("Zm9v\r\n Yg"), &plain));
    static const char *const wrong[] = {"Zm9vY", "Zm9v=", "Zg=", "Zg==Zg==", "Zm9v!", "Zm-_", "===="};
    for (size_t i = 0; i < MR_COUNT(wrong); i++)
        assert_false(mr_base64_decode(mr_text_of(wrong[i]), &plain));
    assert_true(mr_text_is(mr_buffer_text(&plain), "foob"));
    mr_buffer_free(&plain);
}

static void a_part_is_found_only_within_the_text(void **state) {
    (void)state;
    const char bytes[] = "a\0aab";
    assert_ptr_equal(mr_text_find((mr_text){bytes, 5}, "ab"), bytes + 3);
    assert_null(mr_text_find((mr_text){bytes, 4}, "ab"));
    assert_null(mr_text_find((mr_text){0}, "a"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(base64_has_the_known_values),
        cmocka_unit_test(base64_keeps_long_input),
        cmocka_unit_test(what_is_not_base64_leaves_nothing),
        cmocka_unit_test(a_part_is_found_only_within_the_text),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
