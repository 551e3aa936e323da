#include "base/hash.h"
#include "base/numbers.h"
#include "support/testing.h"
#include "json/json.h"

#include <json-c/json.h>

static const char *pick(uint64_t *dice, const char *const *choices, size_t count) {
    return choices[mr_random_at(0, ++*dice) % count];
}

static void add_string(uint64_t *dice, mr_buffer *text) {
    static const char *const parts[] = {"a",
                                        "",
                                        ",",
                                        ":",
                                        "}",
                                        "]",
                                        " ",
                                        "\u00e9",
                                        "\\\"",
                                        "\\\\",
                                        "\\/",
                                        "\\b",
                                        "\\f",
                                        "\\n",
                                        "\\r",
                                        "\\t",
                                        "\\u0000",
                                        "\\u007F",
                                        "\\u0080",
                                        "\\u07ff",
                                        "\\u0800",
                                        "\\uffff",
                                        "\\ud83d\\uDE80",
                                        "\\udbff\\udfff",
                                        "\\ud83d",
                                        "\\ude80"};
    mr_buffer_add(text, "\"");
    for (int i = 0; i < 3; i++)
        mr_buffer_add(text, pick(dice, parts, MR_COUNT(parts)));
    mr_buffer_add(text, "\"");
}

static void add_value(uint64_t *dice, int depth, mr_buffer *text) {
    static const char *const plain[] = {"true",
                                        "false",
                                        "null",
                                        "0",
                                        "-0",
                                        "-12",
                                        "1.50",
                                        "1E3",
                                        "-2e-3",
                                        "9223372036854775807",
                                        "9223372036854775808"};
    static const char *const spaces[] = {"", "", " ", "\r\n\t"};
    const uint64_t roll = mr_random_at(1, ++*dice), kind = roll % (depth ? 4 : 2);
    mr_buffer_add(text, pick(dice, spaces, MR_COUNT(spaces)));
    if (kind == 0)
        mr_buffer_add(text, pick(dice, plain, MR_COUNT(plain)));
    if (kind == 1)
        add_string(dice, text);
    if (kind >= 2) {
        mr_buffer_add(text, kind == 2 ? "[" : "{");
        for (uint64_t i = 0; i < roll / 4 % 4; i++) {
            mr_buffer_add(text, i ? "," : "");
            if (kind == 3) {
                add_string(dice, text);
                mr_buffer_add(text, ":");
            }
            add_value(dice, depth - 1, text);
        }
        mr_buffer_add(text, kind == 2 ? "]" : "}");
    }
    mr_buffer_add(text, pick(dice, spaces, MR_COUNT(spaces)));
}

static void trees_are_those_of_json_c(void **state) {
    (void)state;
    for (uint64_t trial = 0, dice = 0; trial < 5000; trial++) {
        mr_buffer text = {0};
        add_value(&dice, 3, &text);
        char *exact = allocate(text.length, 1); /* so that a sanitizer sees a read beyond it */
        memcpy(exact, text.data, text.length);
        json_object *ours;
        assert_ok(mr_json_parse((mr_text){exact, text.length}, "it", &ours, &error));
        mr_buffer_append(&text, (mr_text){"", 1});
        json_object *theirs = json_tokener_parse(text.data);
        if (!json_object_equal(ours, theirs) ||
            strcmp(json_object_to_json_string(ours), json_object_to_json_string(theirs)) != 0)
            fail_with("%s became %s, not %s", text.data, json_object_to_json_string(ours),
                      json_object_to_json_string(theirs));
        json_object_put(ours);
        json_object_put(theirs);
        free(exact);
        mr_buffer_free(&text);
    }
}

/* Where json-c would give the nearest integer that it holds. */
static void huge_integers_keep_their_spelling(void **state) {
    (void)state;
    const char *text = "[99999999999999999999,-99999999999999999999]";
    json_object *list;
    assert_ok(mr_json_parse(mr_text_of(text), "it", &list, &error));
    assert_string_equal(json_object_to_json_string_ext(list, JSON_C_TO_STRING_PLAIN), text);
    json_object_put(list);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(trees_are_those_of_json_c),
                                       cmocka_unit_test(huge_integers_keep_their_spelling)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
