/* The JSON parser against json-c's, its limits and errors, and the writer against Python's output. */
#include "base/hash.h"
#include "base/numbers.h"
#include "base/work.h"
#include "support/contains.h"
#include "support/testing.h"
#include "json/json.h"

#include <json-c/json.h>
#include <math.h>

static const char *pick(uint64_t *draws, const char *const *choices, size_t count) {
    return choices[mr_random_at(0, ++*draws) % count];
}

static void add_string(uint64_t *draws, mr_buffer *text) {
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
        mr_buffer_add(text, pick(draws, parts, MR_COUNT(parts)));
    mr_buffer_add(text, "\"");
}

static void add_value(uint64_t *draws, int depth, mr_buffer *text) {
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
    const uint64_t roll = mr_random_at(1, ++*draws), kind = roll % (depth ? 4 : 2);
    mr_buffer_add(text, pick(draws, spaces, MR_COUNT(spaces)));
    if (kind == 0)
        mr_buffer_add(text, pick(draws, plain, MR_COUNT(plain)));
    if (kind == 1)
        add_string(draws, text);
    if (kind >= 2) {
        mr_buffer_add(text, kind == 2 ? "[" : "{");
        for (uint64_t i = 0; i < roll / 4 % 4; i++) {
            mr_buffer_add(text, i ? "," : "");
            if (kind == 3) {
                add_string(draws, text);
                mr_buffer_add(text, ":");
            }
            add_value(draws, depth - 1, text);
        }
        mr_buffer_add(text, kind == 2 ? "]" : "}");
    }
    mr_buffer_add(text, pick(draws, spaces, MR_COUNT(spaces)));
}

static void trees_are_those_of_json_c(void **state) {
    (void)state;
    for (uint64_t trial = 0, draws = 0; trial < 5000; trial++) {
        mr_buffer text = {0};
        add_value(&draws, 3, &text);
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

static void json_is_written_as_python_writes_it(void **state) {
    (void)state;
    static const char source[] =
        "{\"z\":[1,-0.0,1.50,1e2,0.1,1e-4,0.00001,1e15,1e16,1.2345678901234567e30,9007199254740993,"
        "-9223372036854775809,123456789012345678901234567890,-1e400],"
        "\"a\":{},\"\":[[],null,true],\"s\":\"\\u00e9/\\\"\\\\\\n\\t\\u0000\\u001b\\u007f\"}";
    static const char python[] =
        "{\"z\": [1, -0.0, 1.5, 100.0, 0.1, 0.0001, 1e-05, 1000000000000000.0, "
        "1e+16, 1.2345678901234567e+30, "
        "9007199254740993, -9223372036854775809, 123456789012345678901234567890, -1e400], "
        "\"a\": {}, \"\": [[], null, true], \"s\": "
        "\"\u00e9/\\\"\\\\\\n\\t\\u0000\\u001b\x7f\"}";
    json_object *value;
    mr_buffer written = {0};
    assert_ok(mr_json_parse(mr_text_of(source), "the test", &value, &error));
    mr_json_write(&written, value);
    mr_buffer_append(&written, (mr_text){"", 1});
    assert_string_equal(written.data, python);
    mr_buffer_free(&written);
    json_object_put(value);
}

static moraine_status parse_repeated(const char *opening, const char *middle, const char *closing,
                                     size_t count, moraine_error *error) {
    mr_buffer text = {0};
    for (size_t i = 0; i <= 2 * count; i++)
        mr_buffer_add(&text, i < count ? opening : i == count ? middle : closing);
    json_object *value;
    moraine_status status = mr_json_parse(mr_buffer_text(&text), "the test", &value, error);
    json_object_put(value);
    mr_buffer_free(&text);
    return status;
}

static void json_is_strict_and_bounded(void **state) {
    (void)state;
    static const char *const good[] = {"null", "-0", " 1e+5\n", "\"\\ud83d\\ude80\x7f\"",
                                       "{ \"\" : [ ] , \"a\":{}}"};
    static const char *const bad[] = {"",       "NaN",      "01",       "1.",   "-",         "1e",
                                      "[1,]",   "[1 2]",    "{'a': 1}", "True", "{\"a\" 1}", "\"\\u12\"",
                                      "\"\n\"", "\"\xff\"", "\"a",      "[}",   "1 /**/"};
    moraine_error problem;
    for (size_t i = 0; i < MR_COUNT(good); i++)
        assert_ok(parse_repeated("", good[i], "", 0, &error));
    for (size_t i = 0; i < MR_COUNT(bad); i++) {
        assert_int_equal(parse_repeated("", bad[i], "", 0, &problem), MORAINE_ERROR_ARGUMENT);
        assert_contains(problem.message, "is not JSON");
    }
    assert_ok(parse_repeated("[", "1", "]", 128, &error));
    assert_int_equal(parse_repeated("[", "", "]", 129, &problem), MORAINE_ERROR_ARGUMENT);
    assert_int_equal(parse_repeated("{\"\":", "1", "}", 1 << 20, &problem), MORAINE_ERROR_ARGUMENT);
    assert_contains(problem.message, "more than 128 levels at byte 513");

    mr_buffer many = {0};
    for (size_t i = 0; i <= 1 << 20; i++)
        mr_buffer_add(&many, i == 0 ? "[{}" : i < 1 << 20 ? ",{}" : "]");
    json_object *value;
    assert_int_equal(mr_json_parse(mr_buffer_text(&many), "the test", &value, &problem),
                     MORAINE_ERROR_ARGUMENT);
    assert_contains(problem.message, "1048577 values");
    mr_buffer_free(&many);
}

static void errors_give_the_offset(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"[1, 2", "end of data at byte 5"},    {"{\"a\": tru}", "character at byte 6"},
        {"\"ab\\x\"", "character at byte 4"},  {"\"\\ud83d\\ude8g\"", "character at byte 12"},
        {"\"a\xc3(\"", "character at byte 2"}, {"{} x", "character at byte 3"}};
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        moraine_error problem;
        assert_int_equal(parse_repeated("", cases[i][0], "", 0, &problem), MORAINE_ERROR_ARGUMENT);
        assert_contains(problem.message, cases[i][1]);
    }
}

static void long_strings_keep_their_characters(void **state) {
    (void)state;
    for (size_t length = 1018; length < 1028; length++) { /* around the parser's stride */
        mr_buffer string = {0}, text = {0};
        for (size_t i = 0; i < length + 600; i++)
            mr_buffer_add(&string, i < length ? "a" : i == length + 1 ? "\n" : "\U0001f680");
        mr_json_write_string(&text, mr_buffer_text(&string), false);
        json_object *value;
        assert_ok(mr_json_parse(mr_buffer_text(&text), "it", &value, &error));
        assert_true(mr_text_equal(mr_json_text(value), mr_buffer_text(&string)));
        json_object_put(value);
        mr_buffer_free(&string);
        mr_buffer_free(&text);
    }
}

typedef struct usage {
    size_t held, peak;
} usage;

static bool reserve(void *user, size_t bytes) {
    usage *ram = user;
    ram->held += bytes;
    ram->peak = MR_MAX(ram->peak, ram->held);
    return true;
}

static void release(void *user, size_t bytes) {
    ((usage *)user)->held -= bytes;
}

/* Parses a list of `count` objects, and checks them unless it is refused. */
static moraine_status parse_objects(size_t count, size_t max_objects, usage *ram, moraine_error *error) {
    mr_buffer text = {0};
    mr_put(&text, "[");
    for (size_t i = 0; i < count; i++)
        MR_PUT(&text, ",{'n':?}", i);
    mr_put(&text, "]");
    json_object *list;
    *ram = (usage){0};
    mr_work_begin((mr_supervisor){.user = ram, .reserve = reserve, .release = release});
    const moraine_status status =
        mr_json_parse_within(mr_buffer_text(&text), "it", max_objects, &list, error);
    mr_work_end();
    assert_int_equal(mr_json_count(list), status == MORAINE_OK ? count : 0);
    for (size_t i = 0; i < mr_json_count(list); i++)
        assert_int_equal(json_object_get_int(json_object_object_get(json_object_array_get_idx(list, i), "n")),
                         i);
    json_object_put(list);
    mr_buffer_free(&text);
    return status;
}

static void large_trees_are_whole_and_their_ram_is_reserved(void **state) {
    (void)state;
    static const size_t counts[] = {1, 8191, 8192, 8193, 50000}; /* the first pass builds 16,384 values */
    usage ram;
    for (size_t i = 0; i < MR_COUNT(counts); i++) {
        assert_ok(parse_objects(counts[i], counts[i], &ram, &error));
        assert_in_range(ram.held, 1000 * counts[i], 1400 * counts[i]);
    }
    moraine_error problem;
    assert_int_equal(parse_objects(200000, 199999, &ram, &problem), MORAINE_ERROR_ARGUMENT);
    assert_string_equal(problem.message, "it has over 199999 objects: send less");
    assert_int_equal(ram.held, 0);
    assert_in_range(ram.peak, 0, 16 * MR_MIB);
}

static void patterns_write_arguments_by_type(void **state) {
    (void)state;
    mr_buffer out = {0};
    mr_put(&out, "[");
    MR_PUT(&out, ",?,?,?,?", (bool)true, -1, (uint64_t)UINT64_MAX, 1.0 / 3);
    MR_PUT(&out, ",{'a':?,'b':?,'c':?}]", (double)NAN, "it's \"?\"\x7f\xff", (const char *)NULL);
    mr_buffer_append(&out, (mr_text){"", 1});
    assert_string_equal(out.data, "[true,-1,18446744073709551615,0.3333333,"
                                  "{\"a\":null,\"b\":\"it's \\\"?\\\"\\u007f\\ufffd\",\"c\":null}]");
    mr_buffer_free(&out);
}

static void edited_files_may_have_comments_and_trailing_commas(void **state) {
    (void)state;
    json_object *root;
    assert_ok(mr_json_parse_lenient(mr_text_of("{\"a\": [1, 2,], // one\n}\n// two"), "it", &root, &error));
    assert_int_equal(mr_json_count(json_object_object_get(root, "a")), 2);
    json_object_put(root);
    moraine_error problem;
    assert_int_equal(mr_json_parse_lenient(mr_text_of("{\"a\": 1\n\"b\": 2}"), "it", &root, &problem),
                     MORAINE_ERROR_FORMAT);
    assert_contains(problem.message, "it, line 2: a comma is missing");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(trees_are_those_of_json_c),
        cmocka_unit_test(huge_integers_keep_their_spelling),
        cmocka_unit_test(json_is_written_as_python_writes_it),
        cmocka_unit_test(json_is_strict_and_bounded),
        cmocka_unit_test(errors_give_the_offset),
        cmocka_unit_test(long_strings_keep_their_characters),
        cmocka_unit_test(large_trees_are_whole_and_their_ram_is_reserved),
        cmocka_unit_test(patterns_write_arguments_by_type),
        cmocka_unit_test(edited_files_may_have_comments_and_trailing_commas),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
