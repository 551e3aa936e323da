/* The loop guard ends loops, and lets honest repetition go on.
 *
 * With files as arguments, it prints those that it would stop as reasoning, and fails if there are any. */
#include "base/hash.h"
#include "base/numbers.h"
#include "chat/loop_guard.h"
#include "support/testing.h"

#include <stdio.h>

static mr_loop_guard guard;

/* After how many bytes it is stopped; 0 if never. */
static size_t stopped_at(mr_text text, bool reasoning) {
    mr_loop_guard_reset(&guard);
    for (size_t at = 0; at < text.length; at++)
        if (mr_loop_guard_take(&guard, (mr_text){text.data + at, 1}, reasoning))
            return at + 1;
    return 0;
}

/* In a unit, # is a counter, and % one of `choices` at random. */
typedef struct pattern {
    const char *start, *unit;
    size_t bytes;
    const char *choices[5];
} pattern;

static size_t run(const pattern *p, bool reasoning) {
    mr_buffer text = {0};
    mr_buffer_add(&text, p->start);
    for (size_t i = 0; text.length < p->bytes; i++) {
        for (const char *c = p->unit; *c; c++) {
            char number[24];
            snprintf(number, sizeof number, "%zu", i);
            const char *choice = p->choices[mr_random_at(i, text.length) % MR_COUNT(p->choices)];
            mr_buffer_append(&text, *c == '#'   ? mr_text_of(number)
                                    : *c == '%' ? mr_text_of(choice)
                                                : (mr_text){c, 1});
        }
    }
    const size_t at = stopped_at(mr_buffer_text(&text), reasoning);
    mr_buffer_free(&text);
    return at;
}

#define DOUBTS                                                                                               \
    { "Wait, that is wrong.", "Let me check again.", "Hmm.", "Is it the cache?", "No, it is not." }
#define NUMBERS                                                                                              \
    { "0", "17", "255", "3.5", "-1" }
#define PARAGRAPH                                                                                            \
    "The test fails because the lock is taken twice. So I should release it before the call. But then "      \
    "another thread could change the list. So I need to hold the lock during the call. But the callee "      \
    "takes "                                                                                                 \
    "it too, and it is not recursive, which is why the test hangs. Let me think about this once more.\n\n"

static void loops_are_ended_soon(void **state) {
    (void)state;
    static const pattern loops[] = {
        {"", "Wait. ", 2600, {0}},
        {"So it is ", "very ", 2600, {0}},
        {"", "a", 2600, {0}},
        {"", "Let me check the file again.\n", 2600, {0}},
        {PARAGRAPH, "Yes. No. ", 2900, {0}},
        {"", PARAGRAPH, 2600, {0}},
        {"", PARAGRAPH PARAGRAPH PARAGRAPH "Or else not. ", 5000, {0}},
        {"", "and then the and then the other ", 2600, {0}},
        {"", "- Check the `config` file\n- Run the tests\n", 2600, {0}},
        {"", "I will call it now: <function=read>\n<parameter=path>\na.py\n", 2600, {0}},
        {"", "等等，让我再检查一下。", 2600, {0}},
        {"", "Подождите, проверю ещё раз. ", 2600, {0}},
        {"", "🤔", 2600, {0}},
        {"", "% ", 5000, DOUBTS},
        {"", "%\n\n", 5000, DOUBTS},
        {"", "#. %\n", 7000, DOUBTS},
        {"", "%", 5000, {"不对。", "让我再想想。", "是这样吗？", "等等！", "再检查一下。"}},
        {"", "Let me try % once more. ", 5500, {"this", "that", "the other way", "the first way", "it"}},
        {"", "This is attempt # and I still need to check the result. ", 18000, {0}},
        {"1/7 = 0.", "142857", 2600, {0}},
        {"", "6926. ", 2600, {0}},
        {"", "1, 2, ", 17000, {0}},
        {"", "\n ", 17000, {0}},
        {"```c\n", "    free(list);\n", 17000, {0}},
        {"", "```sh\nmake test\n```\nThat should work. Let me run it.\n", 2900, {0}},
    };
    for (size_t i = 0; i < MR_COUNT(loops); i++)
        if (!run(&loops[i], true))
            fail_with("this loop goes on: %s", loops[i].unit);
    assert_int_equal(run(&(pattern){"", "Wait. ", 40000, {0}}, false), MR_LOOP_WINDOW);
}

static void honest_repetition_goes_on(void **state) {
    (void)state;
    static const pattern texts[] = {
        {"| n | value | ok |\n", "| # | % | yes |\n", 100000, NUMBERS},
        {"", "#,%,%,%\n", 100000, NUMBERS},
        {"", "2026-01-01 12:00:00.# INFO GET /health 200\n", 100000, {0}},
        {"", "[#] test_case_# ... ok\n", 100000, {0}},
        {"", "    case KEY_#: return values[#];\n", 100000, {0}},
        {"[", "{\"id\": #, \"name\": \"Item #\", \"done\": false},\n", 100000, {0}},
        {"", "# x # = %.\n", 100000, NUMBERS},
        {"", "# bottles of beer on the wall, # bottles of beer. Take one down, pass it around.\n", 9000, {0}},
        {"int table[] = {", "0, ", 12000, {0}},
        {"```\n", "Connection refused, trying again.\n", 12000, {0}},
        {"", PARAGRAPH, 1000, {0}},
    };
    for (size_t i = 0; i < 2 * MR_COUNT(texts); i++)
        if (run(&texts[i / 2], i % 2))
            fail_with("this text is stopped: %s", texts[i / 2].unit);
    assert_int_equal(run(&(pattern){"", "I will not repeat myself.\n", 26000, {0}}, false), 0);
}

static int judge_files(char **paths) {
    int stopped = 0;
    for (; *paths; paths++) {
        static char bytes[1 << 18]; /* more than a model writes at once */
        FILE *file = fopen(*paths, "rb");
        assert_non_null(file);
        const size_t at = stopped_at((mr_text){bytes, fread(bytes, 1, sizeof bytes, file)}, true);
        fclose(file);
        if (at)
            printf("%s is stopped after %zu bytes\n", *paths, at);
        stopped |= at != 0;
    }
    return stopped;
}

int main(int count, char **arguments) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(loops_are_ended_soon),
        cmocka_unit_test(honest_repetition_goes_on),
    };
    return count > 1 ? judge_files(arguments + 1) : cmocka_run_group_tests(tests, NULL, NULL);
}
