/* A turn: parsing reasoning and tool calls, stop strings, and the masks of constrained decoding. */
#include "base/hash.h"
#include "base/numbers.h"
#include "scene.h"
#include "support/contains.h"
#include "support/golden.h"
#include "json/json.h"

#include <stdio.h>

#define STOP "<|im_end|>"
#define CALL(name, body) "<tool_call>\n<function=" name ">\n" body "</function>\n</tool_call>"
#define PARAMETER(name, value) "<parameter=" name ">\n" value "\n</parameter>\n"
#define HELLO "'messages': [{'role': 'user', 'content': 'Hello!'}]"
#define TOOLS                                                                                                \
    "'tools': [{'type': 'function', 'function': {'name': 'f', 'parameters': {'required': ['s'], "            \
    "'properties': {"                                                                                        \
    "'s': {'type': 'string'}, 'i': {'type': 'integer'}, 'b': {'type': 'boolean'}, 'o': {'type': 'object'},"  \
    "'maybe': {'anyOf': [{'type': 'string'}, {'type': 'null'}]}, 'list': {'type': ['string', 'array']},"     \
    "'ref': {'$ref': '#/$defs/id'}, 'pick': {'enum': ['1', '2']}, 'loop': {'$ref': '#/properties/loop'},"    \
    "'old': {'type': 'string', 'nullable': true}}, '$defs': {'id': {'allOf': [{'type': 'string'}]}}}}},"     \
    "{'name': 'g'}]"

static const char plain[] = "{" HELLO ", 'enable_thinking': false}", thinking[] = "{" HELLO "}",
                  with_tools[] = "{" HELLO ", " TOOLS ", 'enable_thinking': false}",
                  thinking_with_tools[] = "{" HELLO ", " TOOLS "}";

static void open_scene(scene *s, const char *chat, mr_rules rules) {
    json_object *root = chat ? loose_json(chat) : NULL;
    assert_ok(scene_open(s, root, rules, NULL, &error));
    json_object_put(root);
}

/* As the engine does it. Returns false at a token that the mask refuses. */
static bool say(scene *s, const char *reply, uint64_t seed) {
    moraine_tokens tokens = tokens_of(reply, seed);
    bool allowed = true, going = true;
    for (size_t i = 0; i < tokens.count && allowed && going; i++) {
        const uint64_t *mask = mr_turn_allowed(s->turn);
        assert_true(!mask || mr_turn_is_constrained(s->turn));
        allowed = mask_has(mask, tokens.ids[i]);
        going = allowed && mr_turn_push(s->turn, tokens.ids[i]);
    }
    moraine_tokens_free(&tokens);
    return allowed;
}

/* However the reply is cut into tokens. */
static mr_outcome expect(const char *chat, mr_rules rules, const char *reply, const char *log) {
    mr_outcome outcome = {0};
    for (uint64_t seed = 6; seed-- > 0;) {
        scene s;
        open_scene(&s, chat, rules);
        if (!say(&s, reply, seed))
            fail_with("%s is refused after %s", reply, scene_log(&s));
        mr_turn_finish(s.turn);
        assert_string_equal(scene_log(&s), log);
        outcome = *mr_turn_outcome(s.turn);
        scene_close(&s);
    }
    return outcome;
}

static void expect_refusal(const char *chat, mr_rules rules, const char *start, const char *refused) {
    scene s;
    open_scene(&s, chat, rules);
    assert_true(say(&s, start, 0));
    if (say(&s, refused, 0))
        fail_with("%s is allowed after %s", refused, start);
    scene_close(&s);
}

static void expect_all(const char *const (*cases)[2], size_t count) {
    for (size_t i = 0; i < count; i++)
        expect(with_tools, (mr_rules){0}, cases[i][0], cases[i][1]);
}

static void add_member(mr_buffer *log, const char *mark, json_object *object, const char *key) {
    mr_text text = mr_json_text(json_object_object_get(object, key));
    mr_buffer_add(log, text.length ? mark : "");
    mr_buffer_append(log, text);
}

static void golden_replies_give_their_events(void **state) {
    (void)state;
    json_object *chats = golden_load("chats");
    size_t call_count = 0;
    for (size_t i = 0; i < mr_json_count(chats); i++) {
        json_object *chat = json_object_array_get_idx(chats, i), *calls = golden_field(chat, "tool_calls");
        json_object_object_foreach(golden_field(chat, "options"), key, value) {
            json_object_object_add(chat, key, json_object_get(value));
        }
        mr_buffer log = {0};
        add_member(&log, "[R]", chat, "reasoning");
        add_member(&log, "[T]", chat, "content");
        for (size_t c = 0; c < mr_json_count(calls); c++, call_count++) {
            add_member(&log, "[C]", json_object_array_get_idx(calls, c), "name");
            mr_buffer_add(&log, "[A]");
            mr_json_write(&log, golden_field(json_object_array_get_idx(calls, c), "arguments"));
            mr_buffer_add(&log, "[END]");
        }
        mr_buffer_append(&log, (mr_text){"", 1});
        for (int demand = 0; demand <= (mr_json_count(calls) > 0); demand++) {
            scene s;
            mr_rules rules = {.tool_choice = demand ? MR_TOOLS_REQUIRED : MR_TOOLS_AUTO};
            assert_ok(scene_open(&s, chat, rules, NULL, &error));
            assert_true(say(&s, json_object_get_string(golden_field(chat, "reply")), 0));
            assert_string_equal(scene_log(&s), log.data);
            assert_int_equal(mr_turn_outcome(s.turn)->ending, MR_ENDING_DONE);
            assert_int_equal(mr_turn_outcome(s.turn)->calls, mr_json_count(calls));
            scene_close(&s);
        }
        mr_buffer_free(&log);
    }
    assert_int_equal(call_count, 5);
    json_object_put(chats);
}

static void arguments_get_the_types_of_their_schema(void **state) {
    (void)state;
    static const char *const cases[][3] = {
        {"s", "12", "\"12\""},
        {"s", "", "\"\""},
        {"s", "\n a\"\\\t\n", "\"\\n a\\\"\\\\\\t\\n\""},
        {"s", "\xf0\x9f\x9a\x80\xff\xe2\x82", "\"\xf0\x9f\x9a\x80\\ufffd\\ufffd\""},
        {"i", " 123456789012345678901234567890 ", "123456789012345678901234567890"},
        {"i", "ten", "\"ten\""},
        {"i", "NaN", "\"NaN\""},
        {"b", "True", "true"},
        {"o", "{\"a\": [1, null]}", "{\"a\": [1, null]}"},
        {"o", "{\"a\": 1,}", "\"{\\\"a\\\": 1,}\""},
        {"maybe", "null", "null"},
        {"maybe", "nullable", "\"nullable\""},
        {"maybe", "7", "\"7\""},
        {"old", "null", "null"},
        {"list", "[\"a long enough list\", false, false, false]",
         "[\"a long enough list\", false, false, false]"},
        {"list", "[a link](to a place that is far)", "\"[a link](to a place that is far)\""},
        {"list", "{}", "\"{}\""},
        {"ref", "007", "\"007\""},
        {"ref", "7", "\"7\""},
        {"pick", "1", "\"1\""},
        {"loop", "1", "1"},
        {"unknown", "-2.5e3", "-2.5e3"},
        {"unknown", "007", "\"007\""},
        {"unknown", "\"quoted\"", "\"\\\"quoted\\\"\""},
    };
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        char reply[256], log[256];
        snprintf(reply, sizeof reply, CALL("f", PARAMETER("%s", "%s")) STOP, cases[i][0], cases[i][1]);
        snprintf(log, sizeof log, "[C]f[A]{\"%s\": %s}[END]", cases[i][0], cases[i][2]);
        expect(with_tools, (mr_rules){0}, reply, log);
    }
}

static void strings_stream_as_they_come(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"s>\n12 and", "{\"s\": \"12 and"},
        {"maybe>\nlong", "{\"maybe\": \"long"},
        {"list>\n[this is not a list of anything at all",
         "{\"list\": \"[this is not a list of anything at all"},
        {"s>\na\n</param", "{\"s\": \"a"},
    };
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        scene s;
        open_scene(&s, with_tools, (mr_rules){0});
        assert_true(say(&s, "<tool_call>\n<function=f>\n<parameter=", 0) && say(&s, cases[i][0], 0));
        assert_string_equal(scene_log(&s) + strlen("[C]f[A]"), cases[i][1]);
        scene_close(&s);
    }
}

static void loose_calls_are_understood(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"Well.\n\n" CALL("g", "") "\n" CALL("new", PARAMETER("a", "1") PARAMETER("b", "x")) STOP,
         "[T]Well.[C]g[A]{}[END][C]new[A]{\"a\": 1, \"b\": \"x\"}[END]"},
        {CALL("g", "") "\nDone." STOP, "[C]g[A]{}[END][T]Done."},
        {"<tool_call><function=f><parameter=s>a</parameter><parameter=i>1</parameter></function></tool_call>",
         "[C]f[A]{\"s\": \"a\", \"i\": 1}[END]"},
        {CALL("\"f\"", "<parameter= i >\n1\n") STOP, "[C]f[A]{\"i\": 1}[END]"},
        {"<tool_call>\n<function=f>\n" PARAMETER("i", "1") "</tool_call>", "[C]f[A]{\"i\": 1}[END]"},
        {"<tool_call>\n<function=f>\n" PARAMETER("i", "1") "</function>" STOP, "[C]f[A]{\"i\": 1}[END]"},
        {"<tool_call>\n<function=f>\n" PARAMETER("i", "1") "</function>\n~</tool_call>\n" CALL("g", ""),
         "[C]f[A]{\"i\": 1}[END][C]g[A]{}[END]"},
    };
    expect_all(cases, MR_COUNT(cases));
}

static void malformed_calls_lose_no_text(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"Use\n<tool_call> tags." STOP, "[T]Use\n<tool_call> tags."},
        {"<tool_call>\n{\"name\": \"f\"}\n</tool_call>" STOP,
         "[T]<tool_call>\n{\"name\": \"f\"}\n</tool_call>"},
        {"<tool_call>" CALL("g", "") STOP, "[T]<tool_call>[C]g[A]{}[END]"},
        {"<tool_call>\n<function=\xff>" STOP, "[T]<tool_call>\n<function=\ufffd>"},
        {"<tool_call>\n<functi", "[T]<tool_call>\n<functi"},
        {CALL("f", "s=1\n") STOP, "[C]f[CUT][T]" CALL("f", "s=1\n")},
        {"<tool_call>\n<function=f>\n<parameter=s>\nab" STOP,
         "[C]f[A]{\"s\": \"ab[CUT][T]<tool_call>\n<function=f>\n<parameter=s>\nab"},
    };
    expect_all(cases, MR_COUNT(cases));
}

static void a_call_that_is_cut_off_is_never_complete(void **state) {
    (void)state;
    moraine_tokens tokens = tokens_of(CALL("f", PARAMETER("s", "a") PARAMETER("i", "1")), 1);
    for (size_t count = 0; count <= 2 * tokens.count + 1; count++) {
        scene s;
        open_scene(&s, with_tools, (mr_rules){.tool_choice = count % 2 ? MR_TOOLS_REQUIRED : MR_TOOLS_AUTO});
        for (size_t i = 0; i < count / 2; i++)
            assert_true(mr_turn_push(s.turn, tokens.ids[i]));
        mr_turn_finish(s.turn);
        assert_false(s.in_call);
        assert_int_equal(mr_turn_outcome(s.turn)->calls, count / 2 == tokens.count);
        assert_int_equal(strstr(scene_log(&s), "[END]") != NULL, count / 2 == tokens.count);
        assert_int_equal(mr_turn_outcome(s.turn)->ending, MR_ENDING_CUT);
        scene_close(&s);
    }
    moraine_tokens_free(&tokens);
}

static void quoted_tags_stay_text(void **state) {
    (void)state;
    static const char *const texts[] = {"```xml\n" CALL("g", "") "\n```",
                                        "~~~~\n```\n" CALL("g", "") "\n~~~~",
                                        "Write `<tool_call><function=g></function></tool_call>`.",
                                        "`</think>` and </think> and <|im_start|>"};
    static const char *const values[] = {
        "a </parameter> b </function> c </tool_call> d <tool_call> e </think>",
        "x = \"</parameter><parameter=i>\"",
        "ends in\n</parameter>",
        "a\n</parameter>\n</function>\n~</tool_call>\nb",
        "a\n<parameter=i>\nb",
        PARAMETER("x", "1") PARAMETER("y", "2"),
        CALL("f", PARAMETER("s", "1") PARAMETER("i", "2")) "\n" CALL("g", ""),
    };
    char reply[512], log[512];
    for (size_t i = 0; i < MR_COUNT(texts); i++) {
        snprintf(reply, sizeof reply, "%s\n\n" CALL("g", "") STOP, texts[i]);
        snprintf(log, sizeof log, "[T]%s[C]g[A]{}[END]", texts[i]);
        expect(with_tools, (mr_rules){0}, reply, log);
    }
    for (size_t i = 0; i < MR_COUNT(values); i++) {
        mr_buffer json = {0};
        for (const char *c = values[i]; *c; c++)
            mr_json_escape(&json, (mr_text){c, *c != '~'}, false);
        snprintf(reply, sizeof reply, CALL("f", PARAMETER("s", "%s") PARAMETER("i", "3")) STOP, values[i]);
        snprintf(log, sizeof log, "[C]f[A]{\"s\": \"%.*s\", \"i\": 3}[END]", (int)json.length, json.data);
        expect(with_tools, (mr_rules){0}, reply, log);
        mr_buffer_free(&json);
    }
    expect(with_tools, (mr_rules){0}, "~" CALL("g", "") STOP, "[T]" CALL("g", ""));
    expect(plain, (mr_rules){0}, CALL("g", "") STOP, "[T]" CALL("g", ""));
    expect(thinking_with_tools, (mr_rules){0},
           "```\n" CALL("g", "") "\n```\n`</think>` ~</think> `a`</think>b" STOP,
           "[R]```\n" CALL("g", "") "\n```\n`</think>` </think> `a`[T]b");
}

static void calls_that_end_an_unclosed_thinking_count(void **state) {
    (void)state;
#define THOUGHT "Not " CALL("f", "") " but\n" CALL("g", "") "\n" CALL("h", "")
    expect(thinking_with_tools, (mr_rules){0}, THOUGHT STOP, "[R]" THOUGHT "[C]g[A]{}[END][C]h[A]{}[END]");
    expect(thinking_with_tools, (mr_rules){0}, THOUGHT, "[R]" THOUGHT);
    expect(thinking_with_tools, (mr_rules){0}, THOUGHT "?" STOP, "[R]" THOUGHT "?");
    expect(thinking_with_tools, (mr_rules){0}, THOUGHT "\n</think>\n\nNo." STOP, "[R]" THOUGHT "[T]No.");
    expect(thinking_with_tools, (mr_rules){.tool_choice = MR_TOOLS_NONE}, THOUGHT STOP, "[R]" THOUGHT);
}

static void stop_strings_end_the_text(void **state) {
    (void)state;
    const mr_text stops[] = {mr_text_of("aab"), mr_text_of(""), mr_text_of("\n\n"), mr_text_of("b"),
                             mr_text_of("\u20ac!")};
    static const struct {
        size_t count;
        const char *reply, *log;
        int stop;
    } cases[] = {
        {1, "aab</think>\n\nxaaaab tail", "[R]aab[T]xaa", 0},
        {1, "r</think>aa" STOP, "[R]r[T]aa", -1},
        {1, "r</think>x\naab", "[R]r[T]x\n", 0},
        {1, "r</think>aa" CALL("f", PARAMETER("s", "aab")) "b", "[R]r[T]aa[C]f[A]{\"s\": \"aab\"}[END][T]b",
         -1},
        {3, "r\n</think>\n\nx\ny\n\n" STOP, "[R]r[T]x\ny", 2},
        {4, "r</think>caab", "[R]r[T]c", 0},
        {5, "r</think>\u20ab\u20ac\u20ac!", "[R]r[T]\u20ab\u20ac", 4},
    };
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        mr_outcome outcome =
            expect(thinking_with_tools, (mr_rules){.stops = stops, .stop_count = cases[i].count},
                   cases[i].reply, cases[i].log);
        assert_int_equal(outcome.ending == MR_ENDING_STOP_STRING ? (int)outcome.stop : -1, cases[i].stop);
    }
}

static void raw_text_and_prefills_keep_their_newlines(void **state) {
    (void)state;
    expect(NULL, (mr_rules){0}, "\n<think>\n</think>" CALL("g", "") "\xe2\n<|endoftext|>",
           "[T]\n<think>\n</think>" CALL("g", "") "\ufffd\n");
    expect("{'messages': [{'role': 'user'}, {'role': 'assistant', 'content': 'A:'}], "
           "'continue_final_message': true}",
           (mr_rules){0}, "\nb\n" STOP, "[T]\nb");
    expect(plain, (mr_rules){0}, "\na\n", "[T]a\n");
}

/* Says letters at random as long as it may, and else the first token that is allowed. Returns the count of
 * reasoning. */
static uint32_t think_on(mr_rules rules, uint32_t tokens, const char *log_end) {
    scene s;
    moraine_tokens words = tokens_of("ab", 1);
    mr_buffer said = {0};
    open_scene(&s, thinking, rules);
    for (uint32_t i = 0; i < tokens; i++) {
        const uint64_t *mask = mr_turn_allowed(s.turn);
        moraine_token token = mask ? 0 : words.ids[i < 4 ? i % 2 : mr_random_at(1, i) % 2];
        while (!mask_has(mask, token))
            token++;
        mr_buffer_append(&said, mr_token_text(pico, token));
        assert_true(mr_turn_push(s.turn, token));
    }
    mr_buffer_append(&said, (mr_text){"", 1});
    assert_contains(said.data, log_end);
    uint32_t count = mr_turn_outcome(s.turn)->reasoning_tokens;
    scene_close(&s);
    mr_buffer_free(&said);
    moraine_tokens_free(&words);
    return count;
}

static void the_budget_closes_the_thinking(void **state) {
    (void)state;
    assert_int_equal(think_on((mr_rules){.reasoning_budget = 3}, 12, "aba\n</think>\n\n"), 5);
    assert_int_equal(think_on((mr_rules){.max_tokens = 1023}, 1023, "ab"), 1023);
    assert_in_range(think_on((mr_rules){.max_tokens = 1024}, 1024, "\n</think>\n\n"), 508, 511);
    assert_in_range(think_on((mr_rules){.max_tokens = 4000}, 4000, "\n</think>\n\n"), 2996, 2999);
    assert_int_equal(think_on((mr_rules){.max_tokens = 1024, .reasoning_budget = 900}, 1024, "</think>"),
                     902);
    assert_int_equal(think_on((mr_rules){.default_budget = 3}, 12, "aba\n</think>\n\n"), 5);
    assert_int_equal(think_on((mr_rules){.default_budget = 3, .reasoning_budget = 6}, 12, "</think>"), 8);
    assert_in_range(think_on((mr_rules){.default_budget = 900, .max_tokens = 1024}, 1024, "</think>"), 508,
                    511);
    assert_int_equal(
        expect(thinking, (mr_rules){.reasoning_budget = 9}, "a</think>b" STOP, "[R]a[T]b").reasoning_tokens,
        2);
}

static void a_stop_token_inside_the_thinking_only_closes_it(void **state) {
    (void)state;
    static const struct {
        const char *chat, *thought, *answer, *log;
        bool json;
    } cases[] = {
        {thinking, "Hm.\n" STOP, "Yes.", "[R]Hm.[T]Yes.", false},
        {thinking, STOP, "Yes.", "[T]Yes.", false},
        {thinking, "Use `<|endoftext|>", "Yes.", "[R]Use `[T]Yes.", false},
        {thinking, "Hm." STOP, "{}", "[R]Hm.[T]{}", true},
        {thinking_with_tools, "<tool_call>" STOP, CALL("g", ""), "[R]<tool_call>[C]g[A]{}[END]", false},
    };
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        scene s;
        open_scene(&s, cases[i].chat, (mr_rules){.json = cases[i].json});
        assert_true(say(&s, cases[i].thought, 0) && say(&s, "\n\n", 0));
        assert_false(say(&s, STOP, 0));
        assert_true(say(&s, cases[i].answer, 0) && say(&s, STOP, 0));
        assert_string_equal(scene_log(&s), cases[i].log);
        assert_int_equal(mr_turn_outcome(s.turn)->ending, MR_ENDING_DONE);
        scene_close(&s);
    }
}

static void a_loop_closes_the_thinking_and_ends_the_text(void **state) {
    (void)state;
    static const char *const phrases[] = {"Wait, let me check that again. ", "!"};
    for (size_t i = 0; i < MR_COUNT(phrases); i++) {
        scene s;
        open_scene(&s, thinking, (mr_rules){0});
        int times = 0;
        while (say(&s, phrases[i], 1))
            assert_in_range(++times, 1, 256);
        assert_true(say(&s, "\n</think>\n\n", 0) && say(&s, "Yes.", 0));
        assert_contains(scene_log(&s), "[T]Yes.");
        for (times = 0; mr_turn_outcome(s.turn)->ending == MR_ENDING_CUT; times++)
            assert_true(say(&s, phrases[i], 1) && times < 1100);
        assert_int_equal(mr_turn_outcome(s.turn)->ending, MR_ENDING_REPETITION);
        scene_close(&s);
    }
}

static void repetition_ends_the_turn(void **state) {
    (void)state;
    for (int ignore = 0; ignore < 2; ignore++) {
        scene s;
        open_scene(&s, plain, (mr_rules){.ignore_stop = ignore});
        moraine_tokens marks = tokens_of("!?", 1);
        for (int i = 1; i < 2 * 256; i++)
            assert_int_equal(mr_turn_push(s.turn, marks.ids[i >= 256]), ignore || i < 511);
        assert_int_equal(mr_turn_push(s.turn, moraine_token_find(pico, STOP)), ignore);
        assert_int_equal(mr_turn_outcome(s.turn)->ending, ignore ? MR_ENDING_CUT : MR_ENDING_REPETITION);
        moraine_tokens_free(&marks);
        scene_close(&s);
    }
}

static void the_mask_enforces_the_tool_choice(void **state) {
    (void)state;
    const mr_rules none = {.tool_choice = MR_TOOLS_NONE}, required = {.tool_choice = MR_TOOLS_REQUIRED},
                   named = {.tool_choice = MR_TOOLS_NAMED, .tool_name = mr_text_of("g")},
                   single = {.single_call = true}, json = {.json = true};
    expect_refusal(thinking_with_tools, none, "<tool_call></think>a", "<tool_call>");
    expect_refusal(thinking_with_tools, required, "Hm." STOP "\n\n", STOP);
    expect_refusal(thinking_with_tools, required, "Hm.\n</think>\n\n", "Hello");
    expect_refusal(with_tools, required, "", STOP);
    expect_refusal(with_tools, required, "<tool_call>\n<function=", "h");
    expect_refusal(with_tools, required, "<tool_call>\n<function=f>\n" PARAMETER("i", "1"), "</function>");
    expect_refusal(with_tools, required, "<tool_call>\n<function=f>\n" PARAMETER("i", "1"), "<parameter=i>");
    expect_refusal(with_tools, required, "<tool_call>\n<function=f>\n<parameter=i>\n", "ten");
    expect_refusal(with_tools, required, "<tool_call>\n<function=f>\n<parameter=s>\na", STOP);
    expect_refusal(with_tools, required, CALL("g", ""), "\nDone");
    expect(with_tools, required, CALL("f", PARAMETER("i", "1") PARAMETER("s", "2")) "\n" CALL("g", "") STOP,
           "[C]f[A]{\"i\": 1, \"s\": \"2\"}[END][C]g[A]{}[END]");
    expect_refusal(with_tools, named, "<tool_call>\n<function=", "f");
    expect_refusal(with_tools, named, CALL("g", ""), "\n");
    expect_refusal(with_tools, single, CALL("g", ""), "\n");
    expect(with_tools, single, "So." CALL("g", "") STOP, "[T]So.[C]g[A]{}[END]");
    expect(with_tools, json, CALL("g", "") STOP, "[C]g[A]{}[END]");
    expect(with_tools, json, "{\"a\": \"~<tool_call>\"}" STOP, "[T]{\"a\": \"<tool_call>\"}");
    expect_refusal(with_tools, json, "{}", "<tool_call>");
    expect_refusal(plain, json, "", "[");
    expect_refusal(thinking, json, "Hm.\n</think>\n\n{\"a\": 1", STOP);
}

static void a_call_that_breaks_an_unenforced_keyword_is_text(void **state) {
    (void)state;
    static const char chat[] =
        "{" HELLO ", 'enable_thinking': false, 'tools': [{'name': 'f', 'strict': true, "
        "'parameters': {'properties': {'a': {'type': 'array', 'uniqueItems': true}}}}]}";
#define TWICE CALL("f", PARAMETER("a", "[1, 1]"))
    const mr_outcome outcome =
        expect(chat, (mr_rules){0}, TWICE "\n" CALL("f", PARAMETER("a", "[1, 2]")) STOP,
               "[C]f[CUT][T]" TWICE "[C]f[A]{\"a\": [1, 2]}[END]");
    assert_int_equal(outcome.calls, 1);
}

static void a_token_outside_the_mask_is_a_failure(void **state) {
    (void)state;
    scene s;
    open_scene(&s, plain, (mr_rules){.json = true});
    assert_true(say(&s, "{", 0));
    assert_false(mr_turn_push(s.turn, moraine_token_find(pico, STOP)));
    assert_int_equal(mr_turn_outcome(s.turn)->ending, MR_ENDING_FAILED);
    assert_contains(mr_turn_outcome(s.turn)->error.message, "schema");
    scene_close(&s);
}

static void impossible_rules_are_refused(void **state) {
    (void)state;
    static const mr_text stops[257];
    const struct {
        const char *chat;
        mr_rules rules;
        const char *message;
    } cases[] = {
        {plain, {.tool_choice = MR_TOOLS_REQUIRED}, "there are no `tools`"},
        {with_tools, {.tool_choice = MR_TOOLS_NAMED, .tool_name = mr_text_of("h")}, "names `h`"},
        {"{" HELLO ", 'tools': [{'name': 'a>', 'strict': true}]}", {0}, "tools[0] needs a name"},
        {"{" HELLO ", 'tools': [{'name': 'a', 'strict': true}, {'name': 'a'}]}", {0}, "the same name"},
        {"{" HELLO ", 'tools': [{'name': 'a', 'strict': true, 'parameters': {'type': 'string'}}]}",
         {0},
         "tool `a` must"},
        {"{'messages': [{'role': 'assistant', 'content': '{'}], 'continue_final_message': true}",
         {.json = true},
         "prefilled"},
        {plain, {.stops = stops, .stop_count = MR_COUNT(stops)}, "257 stop strings"},
    };
    for (size_t i = 0; i < MR_COUNT(cases); i++) {
        scene s;
        moraine_error error;
        json_object *root = loose_json(cases[i].chat);
        assert_int_equal(scene_open(&s, root, cases[i].rules, NULL, &error), MORAINE_ERROR_ARGUMENT);
        assert_contains(error.message, cases[i].message);
        json_object_put(root);
    }
}

/* The scene checks the order of the events and their UTF-8. */
static void any_mixture_of_tags_gives_sound_events(void **state) {
    (void)state;
    static const char *const pieces[] = {"<tool_call>\n<function=f>\n",
                                         "<tool_call>",
                                         "</tool_call>",
                                         "~</tool_call>",
                                         "<function=g>",
                                         "</function>",
                                         "<parameter=s>\n",
                                         "<parameter=list>",
                                         "<parameter=o>\n",
                                         "\n</parameter>\n",
                                         "</parameter>",
                                         "\n</parameter>\n</function>\n</tool_call>",
                                         "\n",
                                         " ",
                                         "[1]",
                                         "\"",
                                         "\\",
                                         "\xe2\x82",
                                         "\xac",
                                         "</think>"};
    size_t complete = 0;
    for (uint64_t seed = 0; seed < 1500; seed++) {
        scene s;
        open_scene(&s, with_tools, (mr_rules){0});
        assert_true(say(&s, pieces[0], 0) && say(&s, pieces[6 + seed % 3], 0));
        for (uint64_t i = 0; i < 14; i++)
            assert_true(say(&s, pieces[mr_random_at(seed, i) % MR_COUNT(pieces)], seed % 3));
        assert_true(say(&s, STOP, 0));
        assert_false(s.in_call);
        for (const char *at = scene_log(&s); (at = strstr(at, "[A]")); at++) {
            const char *end = strstr(at, "[END]"), *cut = strstr(at, "[CUT]");
            if (end && (!cut || end < cut)) {
                assert_int_equal(mr_json_validate((mr_text){at + 3, (size_t)(end - at - 3)}, 9).type,
                                 MR_JSON_OBJECT);
                complete++;
            }
        }
        scene_close(&s);
    }
    assert_in_range(complete, 500, 5000);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(golden_replies_give_their_events),
        cmocka_unit_test(arguments_get_the_types_of_their_schema),
        cmocka_unit_test(strings_stream_as_they_come),
        cmocka_unit_test(loose_calls_are_understood),
        cmocka_unit_test(malformed_calls_lose_no_text),
        cmocka_unit_test(a_call_that_is_cut_off_is_never_complete),
        cmocka_unit_test(quoted_tags_stay_text),
        cmocka_unit_test(calls_that_end_an_unclosed_thinking_count),
        cmocka_unit_test(stop_strings_end_the_text),
        cmocka_unit_test(raw_text_and_prefills_keep_their_newlines),
        cmocka_unit_test(the_budget_closes_the_thinking),
        cmocka_unit_test(a_stop_token_inside_the_thinking_only_closes_it),
        cmocka_unit_test(a_loop_closes_the_thinking_and_ends_the_text),
        cmocka_unit_test(repetition_ends_the_turn),
        cmocka_unit_test(the_mask_enforces_the_tool_choice),
        cmocka_unit_test(a_call_that_breaks_an_unenforced_keyword_is_text),
        cmocka_unit_test(a_token_outside_the_mask_is_a_failure),
        cmocka_unit_test(impossible_rules_are_refused),
        cmocka_unit_test(any_mixture_of_tags_gives_sound_events),
    };
    return cmocka_run_group_tests(tests, scene_set_up, scene_tear_down);
}
