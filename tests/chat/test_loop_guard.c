/* The loop guard ends loops, and lets honest repetition go on.
 *
 * With files as arguments, it prints for each the byte at which it is stopped, or 0, in each of `ways`.
 * loop_corpus.py gives it real texts. */
#include "base/hash.h"
#include "base/numbers.h"
#include "chat/loop_guard.h"
#include "scene.h"

#include <stdio.h>

typedef enum place { IN_THINKING, IN_TEXT, IN_CALL } place;

/* Gives a turn the text, after a message of `role` that holds `shown`. Returns after how many bytes the
 * thinking is closed or the turn ended; 0 if never. */
static size_t stopped_under(const char *role, mr_text shown, mr_text text, place where, mr_rules rules) {
    mr_buffer json = {0};
    json_object *root;
    MR_PUT(&json, "{'messages':[{'role':'user','content':'Look.'},{'role':?,'content':?},", role, shown);
    MR_PUT(&json, "{'role':'user','content':'Write.'}],'tools':[{'name':'f'}],'enable_thinking':?}",
           (bool)(where == IN_THINKING));
    assert_ok(mr_json_parse(mr_buffer_text(&json), "the test", &root, &error));
    scene s;
    assert_ok(scene_open(&s, root, rules, NULL, &error));
    moraine_tokens tokens =
        tokens_of(where == IN_CALL ? "<tool_call>\n<function=f>\n<parameter=s>\n" : "", 0);
    const size_t opening = tokens.count;
    assert_ok(moraine_tokenize(pico, text.data, text.length, false, &tokens, &error));
    size_t bytes = 0;
    bool stopped = false;
    for (size_t i = 0; i < tokens.count && !stopped; i++) {
        stopped = !mr_turn_push(s.turn, tokens.ids[i]) || mr_turn_allowed(s.turn);
        bytes += i < opening ? 0 : mr_token_text(pico, tokens.ids[i]).length;
    }
    moraine_tokens_free(&tokens);
    scene_close(&s);
    json_object_put(root);
    mr_buffer_free(&json);
    return stopped ? bytes : 0;
}

static size_t stopped_after(const char *role, mr_text shown, mr_text text, place where) {
    return stopped_under(role, shown, text, where, (mr_rules){0});
}

/* In a unit, # is a counter, and % one of `choices` at random. */
typedef struct pattern {
    const char *start, *unit;
    size_t bytes;
    const char *choices[5];
} pattern;

static mr_buffer expand(const pattern *p) {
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
    return text;
}

static size_t run(const pattern *p, place where) {
    mr_buffer text = expand(p);
    const size_t at = stopped_after("user", mr_text_of("Hi."), mr_buffer_text(&text), where);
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
        {"", "a", 8300, {0}},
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
        {"", "1, 2, ", 50000, {0}},
        {"", "\n ", 17000, {0}},
        {"```c\n", "    free(list);\n", 132000, {0}},
        {"", "Wait\xe2\x80\xa6\n\n", 2600, {0}},
        {"", "\tand check it again\n", 2600, {0}},
        {"", "    *   Wait, let me check `the_list` once more\n", 2600, {0}},
        {"", "So |x| is small, and the sum converges\n", 2600, {0}},
        {"", "    *   Okay\n", 17000, {0}},
        {"", "    *   *So* `x` = 15.\n", 17000, {0}},
        {"", "**Hmm...**\n\n", 17000, {0}},
        {"", "and then I check the file,\n", 17000, {0}},
        {"```\n", "Let me check the file again.\n", 17000, {0}},
        {"", "```sh\nmake test\n```\nThat should work. Let me run it.\n", 2900, {0}},
    };
    for (size_t i = 0; i < MR_COUNT(loops); i++)
        if (!run(&loops[i], IN_THINKING))
            fail_with("this loop goes on: %s", loops[i].unit);
    for (place where = IN_TEXT; where <= IN_CALL; where++)
        assert_in_range(run(&(pattern){"", "Wait. ", 40000, {0}}, where), MR_LOOP_WINDOW,
                        MR_LOOP_WINDOW + 512);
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
        {"", "suffix_none,\n", 12000, {0}},
        {"int table[] = {", "0, ", 12000, {0}},
        {"```\n", "Connection refused, trying again.\n", 12000, {0}},
        {"", PARAGRAPH, 1000, {0}},
    };
    for (size_t i = 0; i < 2 * MR_COUNT(texts); i++)
        if (run(&texts[i / 2], i % 2 ? IN_THINKING : IN_TEXT))
            fail_with("this text is stopped: %s", texts[i / 2].unit);
    assert_int_equal(run(&(pattern){"", "I will not repeat myself.\n", 26000, {0}}, IN_TEXT), 0);
}

#define ZERO_ROW "    (low : $00; high : $00;),\n"
#define UNUSED_ROW "      (character : 0; state : not_assigned; spare : 0),\n"
#define STARS "★★★★★★★★★★★★★★★★★★★★★★★★★★★★★★★★★★★★★★★★\n"

static void data_may_repeat_exactly(void **state) {
    (void)state;
    static const pattern texts[] = {
        {"weights = (\n", ZERO_ROW, 60000, {0}},
        {"code_page = (\n", UNUSED_ROW, 250000, {0}},
        {"trampolines:\n", "\tCALL\tdispatch_callback(SB)\n", 70000, {0}},
        {"padding:\n", "WORD $0; ", 20000, {0}},
        {"const banner = `\n", STARS, 250000, {0}},
        {"{\"digest\", \"", "q", 3000, {0}},
        {"name,", "-", 3000, {0}},
        {"type Deep = ", ">", 3000, {0}},
        {"INSERT INTO t VALUES ('", "klmnopqrst", 40000, {0}},
        {"names = [", "\"red\", \"tan\", \"blue\", ", 40000, {0}},
        {"stack overflow\n", "  |   called from `descend` in $SRC/walker.rs:12:9\n", 40000, {0}},
    };
    for (size_t i = 0; i < MR_COUNT(texts); i++)
        for (place where = IN_THINKING; where <= IN_CALL; where++)
            if (run(&texts[i], where))
                fail_with("this text is stopped: %s", texts[i].unit);
}

static void loops_of_data_are_ended_too(void **state) {
    (void)state;
    mr_buffer rows = expand(&(pattern){"", UNUSED_ROW, 270000, {0}});
    const mr_text text = mr_buffer_text(&rows);
    moraine_tokens row = tokens_of(UNUSED_ROW, 0);
    const size_t half = 100000 / 2 * strlen(UNUSED_ROW) / row.count;
    for (place where = IN_THINKING; where <= IN_CALL; where++) {
        assert_in_range(run(&(pattern){"", "0x00, ", 50000, {0}}, where), 6 * 8192, 6 * 8192 + 100);
        assert_in_range(stopped_after("user", mr_text_of("Hi."), text, where), 262144, 262144 + 100);
        assert_in_range(
            stopped_under("user", mr_text_of("Hi."), text, where, (mr_rules){.max_tokens = 100000}), half,
            half + 2500);
    }
    /* A small limit does not make data suspect sooner than words. */
    assert_in_range(stopped_under("user", mr_text_of("Hi."), text, IN_CALL, (mr_rules){.max_tokens = 2000}),
                    MR_LOOP_WINDOW, MR_LOOP_WINDOW + 100);
    moraine_tokens_free(&row);
    mr_buffer_free(&rows);
}

#define ZERO_ROW_LIMIT (8192 * (sizeof ZERO_ROW - 1))

/* The model writes `unit` without end. The prompt has 40,000 bytes of it, with line numbers as agents add. */
static void a_copy_may_be_as_long_as_its_source(void **state) {
    (void)state;
    static const struct {
        const char *unit, *source;
        place where;
        size_t limit;
    } cases[] = {
        {ZERO_ROW, "#\t" ZERO_ROW, IN_THINKING, ZERO_ROW_LIMIT},
        {ZERO_ROW, "#\t" ZERO_ROW, IN_CALL, ZERO_ROW_LIMIT},
        {"The connection to server % was refused.\n", "The connection to server % was refused.\n",
         IN_THINKING, 4096},
        {"!", "!", IN_TEXT, 256},
    };
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        mr_buffer source = expand(&(pattern){"", cases[i].source, 40000, {"A", "B", "C", "D", "E"}}),
                  text = expand(
                      &(pattern){"", cases[i].unit, cases[i].limit + 43000, {"A", "B", "C", "D", "E"}});
        const mr_text shown = mr_buffer_text(&source), written = mr_buffer_text(&text);
        const size_t alone = stopped_after("user", mr_text_of(PARAGRAPH), written, cases[i].where);
        assert_in_range(alone, cases[i].limit, cases[i].limit + 2048);
        assert_in_range(stopped_after("user", shown, written, cases[i].where), alone + 32000, alone + 40100);
        assert_int_equal(stopped_after("assistant", shown, written, cases[i].where), alone);
        mr_buffer_free(&source);
        mr_buffer_free(&text);
    }
}

static void an_answer_may_repeat_for_as_long_as_it_had_not(void **state) {
    (void)state;
    mr_buffer start = expand(&(pattern){"", "    (low : $#; high : $00;),\n", 20000, {0}});
    mr_buffer_append(&start, (mr_text){"", 1});
    const pattern table = {start.data, ZERO_ROW, 300000, {0}};
    /* The repetition begins within the last row that varies. */
    const size_t least = start.length - sizeof ZERO_ROW, most = start.length + sizeof ZERO_ROW;
    assert_in_range(run(&table, IN_CALL), 2 * least + ZERO_ROW_LIMIT, 2 * most + ZERO_ROW_LIMIT);
    assert_in_range(run(&table, IN_THINKING), least + ZERO_ROW_LIMIT, most + ZERO_ROW_LIMIT);
    mr_buffer_free(&start);
}

static void numbers_and_code_may_repeat_one_token_for_longer(void **state) {
    (void)state;
    assert_int_equal(run(&(pattern){"", "!", 9000, {0}}, IN_TEXT), 256);
    assert_int_equal(run(&(pattern){"1", "0", 9000, {0}}, IN_TEXT), 1 + 8192);
    assert_int_equal(run(&(pattern){"```\n", "!", 9000, {0}}, IN_TEXT), 4 + 8192);
    assert_int_equal(run(&(pattern){"", "!", 9000, {0}}, IN_CALL), 8192);
}

static int judge_files(char **paths) {
    static const struct {
        place where;
        bool copied;
    } ways[] = {{IN_CALL, false}, {IN_THINKING, false}, {IN_CALL, true}, {IN_THINKING, true}};
    scene_set_up(NULL);
    for (; *paths; paths++) {
        static char bytes[1 << 18]; /* more than a model writes at once */
        FILE *file = fopen(*paths, "rb");
        assert_non_null(file);
        const mr_text text = {bytes, fread(bytes, 1, sizeof bytes, file)};
        fclose(file);
        for (size_t i = 0; i < MR_COUNT(ways); i++)
            printf("%zu ",
                   stopped_after("user", ways[i].copied ? text : mr_text_of("Hi."), text, ways[i].where));
        puts(*paths);
    }
    return scene_tear_down(NULL);
}

int main(int count, char **arguments) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(loops_are_ended_soon),
        cmocka_unit_test(honest_repetition_goes_on),
        cmocka_unit_test(data_may_repeat_exactly),
        cmocka_unit_test(loops_of_data_are_ended_too),
        cmocka_unit_test(a_copy_may_be_as_long_as_its_source),
        cmocka_unit_test(an_answer_may_repeat_for_as_long_as_it_had_not),
        cmocka_unit_test(numbers_and_code_may_repeat_one_token_for_longer),
    };
    return count > 1 ? judge_files(arguments + 1)
                     : cmocka_run_group_tests(tests, scene_set_up, scene_tear_down);
}
