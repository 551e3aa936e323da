/* Masks over a made-up vocabulary of the real model's size, against trying each token. It prints their CPU
 * times.
 */
#include "base/hash.h"
#include "base/numbers.h"

#include "chat/scene.h"
#include "grammar/matcher.h"
#include "grammar/trie.h"

#include <time.h>

enum { VOCABULARY = 248320, WORDS = VOCABULARY / 64, SAMPLES = 1500 };

static mr_arena storage;
static mr_text texts[VOCABULARY];
static mr_vocab_trie *large;

/* Every byte; then words in three scripts, and one in twelve of punctuation and broken characters. */
static void spell(mr_buffer *text, uint64_t token) {
    static const char *const marks[] = {
        "\"", "\"", ":", ",", "{", "}",    "[",    "]",        "\\",   "\n",       " ", " ",  "n",
        "u",  "a",  "0", ".", "-", "\xe4", "\xb8", "\xf0\x9f", "\xed", "\xc3\xa9", "<", "</", "----------"};
    uint64_t kind = mr_random_at(token, 0) % 12, count = 3 + mr_random_at(token, 1) % (kind < 7 ? 7 : 3);
    if (token < 256)
        mr_buffer_append(text, (mr_text){(char[]){(char)token}, 1});
    for (uint64_t i = 0; token >= 256 && i < count; i++) {
        uint64_t random = mr_random_at(token, 2 + i);
        char letter = i == 0 && kind < 4 ? ' ' : (char)('a' + random % 26);
        char wide[] = {kind < 9 ? '\xd0' : '\xe5', (char)(0x90 + random % 32),
                       (char)(0x80 + random / 32 % 64)};
        mr_buffer_append(text, kind == 11 ? mr_text_of(marks[random % MR_COUNT(marks)])
                               : kind < 7 ? (mr_text){&letter, 1}
                                          : (mr_text){wide, kind < 9 ? 2 : 3});
    }
}

static int set_up(void **state) {
    (void)state;
    enum { SLOTS = 1 << 20 };
    bool *taken = allocate(SLOTS, sizeof *taken);
    mr_buffer text = {0};
    for (uint64_t draw = 0, token = 0; token < VOCABULARY; draw++) {
        text.length = 0;
        spell(&text, draw);
        bool *slot = &taken[mr_hash_bytes(text.data, text.length) % SLOTS];
        if (!*slot)
            texts[token++] = mr_arena_copy(&storage, mr_buffer_text(&text));
        *slot = true;
    }
    free(taken);
    mr_buffer_free(&text);
    return mr_vocab_trie_of(texts, VOCABULARY, &large, NULL) == MORAINE_OK ? 0 : -1;
}

static int tear_down(void **state) {
    (void)state;
    mr_vocab_trie_free(large);
    mr_arena_free(&storage);
    return 0;
}

static void check_mask(mr_matcher *probe, const mr_grammar_value *value, mr_text before,
                       const uint64_t *mask) {
    for (uint64_t i = 0; i < SAMPLES; i++) {
        moraine_token token = (moraine_token)(i < 256 ? i : mr_random_at(before.length, i) % VOCABULARY);
        mr_matcher_start(probe, value, 0);
        bool fits = mr_matcher_accept(probe, before) && mr_matcher_accept(probe, texts[token]);
        if (fits != mask_has(mask, token))
            fail_with("after %.*s the mask is wrong about %s", (int)before.length, before.data,
                      texts[token].data);
    }
}

/* Takes `text` two bytes at a time. */
static void follow(const char *name, const char *schema_text, mr_style style, const char *text) {
    json_object *schema = loose_json(schema_text);
    mr_arena arena = {0};
    const mr_grammar_value *value;
    assert_ok(mr_grammar_compile(&arena, schema, style, name, &value, &error));
    mr_matcher *matcher = mr_matcher_new(), *probe = mr_matcher_new();
    static uint64_t mask[WORDS];
    size_t masks = 0, length = strlen(text);
    double total = 0, worst = 0;
    mr_matcher_start(matcher, value, 0);
    for (size_t at = 0; at < length; at += 2, masks++) {
        clock_t start = clock();
        mr_matcher_fill_mask(matcher, large, mask);
        double seconds = (double)(clock() - start) / CLOCKS_PER_SEC;
        total += seconds;
        worst = MR_MAX(worst, seconds);
        check_mask(probe, value, (mr_text){text, at}, mask);
        assert_true(mr_matcher_accept(matcher, (mr_text){text + at, MR_MIN(length - at, (size_t)2)}));
    }
    assert_true(mr_matcher_complete(matcher));
    print_message("%s: mean %.3f ms, worst %.3f ms\n", name, total / (double)masks * 1e3, worst * 1e3);
    mr_matcher_free(matcher);
    mr_matcher_free(probe);
    mr_arena_free(&arena);
    json_object_put(schema);
}

#define SENTENCE "Some words, a \\\"quote\\\", \u4e16\u754c and then more of the same words"

static void masks_hold_exactly_the_tokens_that_fit(void **state) {
    (void)state;
    follow("any object", "{'type': 'object'}", MR_STYLE_JSON,
           "{\n  \"text\": \"" SENTENCE "\",\n  \"list\": [1.5, true, {\"a\": null}]\n}");
    follow("members",
           "{'properties': {'name': {'type': 'string'}, 'kind': {'enum': ['one', 'other']}, 'age': "
           "{'minimum': 0}}}",
           MR_STYLE_JSON, "{\"name\": \"" SENTENCE "\", \"kind\": \"other\", \"age\": 31, \"names\": 1}");
    follow("maxLength", "{'type': 'string', 'minLength': 5, 'maxLength': 64}", MR_STYLE_JSON,
           "\"" SENTENCE "\"");
    follow("choices", "{'anyOf': [{'maxLength': 9}, {'pattern': '^[a-z]*$'}, {'const': 'abc defghi jk'}]}",
           MR_STYLE_JSON, "\"abcdefghijklmn\"");
    follow("date-time", "{'format': 'date-time'}", MR_STYLE_JSON, "\"2025-01-31T23:59:59Z\"");
    follow("wide pattern", "{'pattern': '^[^/]+$'}", MR_STYLE_JSON, "\"" SENTENCE "\"");
    follow("wide pattern and maxLength", "{'pattern': '^[^/]+$', 'maxLength': 100}", MR_STYLE_JSON,
           "\"" SENTENCE "\"");
    follow("near maxLength", "{'pattern': '^[a-z ]+[.]{3}$', 'maxLength': 40}", MR_STYLE_JSON,
           "\"some words that use all of their room...\"");
    follow("call", "{'properties': {'text': {'type': 'string'}, 'any': true}}", MR_STYLE_CALL,
           "\n<parameter=text>\n" SENTENCE
           "\n</p\n</parameter>\n<parameter=any>\n[\"a\"]\n</parameter>\n</function>\n");
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(masks_hold_exactly_the_tokens_that_fit)};
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
