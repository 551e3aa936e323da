/* The BPE tokenizer and its NFC normalisation. */
#include "base/hash.h"
#include "base/numbers.h"
#include "base/text.h"
#include "format/gguf.h"
#include "format/merges.h"
#include "format/nfc.h"
#include "format/tokenizer.h"
#include "support/golden.h"
#include "support/testing.h"

#include <stdio.h>
#include <time.h>

#include <utf8proc.h>

#define PICO(shard) MR_SOURCE_DIR "/models/pico/pico-IQ3_S-0000" #shard "-of-00002.gguf"
#define TEXT(literal) ((mr_text){literal, sizeof(literal) - 1})

enum { END_OF_TEXT = 1244, IM_END = 1246, THINK = 1268, FIRST_PADDING = 1270, SIZE = 1280 };

static mr_tokenizer *pico;

static int open_pico(void **state) {
    (void)state;
    mr_gguf *gguf;
    if (mr_gguf_open(PICO(1), &gguf, NULL) != MORAINE_OK)
        return -1;
    moraine_status status = mr_tokenizer_new(gguf, &pico, NULL);
    mr_gguf_close(gguf);
    return status == MORAINE_OK ? 0 : -1;
}

static int close_pico(void **state) {
    (void)state;
    mr_tokenizer_free(pico);
    return 0;
}

static moraine_tokens encode(mr_text text, bool special) {
    moraine_tokens tokens = {0};
    assert_ok(mr_tokenizer_encode(pico, text.data, text.length, special, &tokens, &error));
    return tokens;
}

static void assert_decodes_to(const moraine_tokens *tokens, mr_text expected) {
    mr_buffer decoded = {0};
    for (size_t i = 0; i < tokens->count; i++) {
        mr_text piece;
        piece.data = mr_tokenizer_text(pico, tokens->ids[i], &piece.length);
        mr_buffer_append(&decoded, piece);
    }
    assert_true(mr_text_equal(mr_buffer_text(&decoded), expected));
    mr_buffer_free(&decoded);
}

static mr_text text_member(json_object *object, const char *key) {
    json_object *value = golden_field(object, key);
    return (mr_text){json_object_get_string(value), (size_t)json_object_get_string_len(value)};
}

static void matches_the_golden_cases(void **state) {
    (void)state;
    json_object *cases = golden_load("tokenizer");
    assert_int_equal(json_object_array_length(cases), 26);
    for (size_t i = 0; i < json_object_array_length(cases); i++) {
        json_object *one = json_object_array_get_idx(cases, i), *expected = golden_field(one, "tokens");
        moraine_tokens tokens = encode(text_member(one, "text"), true);
        assert_int_equal(tokens.count, json_object_array_length(expected));
        for (size_t t = 0; t < tokens.count; t++)
            assert_int_equal(tokens.ids[t], json_object_get_int(json_object_array_get_idx(expected, t)));
        assert_decodes_to(&tokens, text_member(one, "decoded"));
        moraine_tokens_free(&tokens);
    }
    json_object_put(cases);
}

static void spellings_stay_text_unless_special(void **state) {
    (void)state;
    mr_text text = TEXT("<|im_start|>system\n<think></think><tool_call><|im_end|>[PAD1275]");
    moraine_tokens tokens = encode(text, false);
    for (size_t i = 0; i < tokens.count; i++)
        assert_in_range(tokens.ids[i], 0, END_OF_TEXT - 1);
    assert_decodes_to(&tokens, text);
    moraine_tokens_free(&tokens);
}

static void describes_single_tokens(void **state) {
    (void)state;
    assert_int_equal(mr_tokenizer_find(pico, "<think>"), THINK);
    const char *const absent[] = {"", "a", "<think", "<think> ", "[PAD1275]"};
    for (size_t i = 0; i < MR_COUNT(absent); i++)
        assert_int_equal(mr_tokenizer_find(pico, absent[i]), -1);
    const moraine_token silent[] = {-1, FIRST_PADDING, SIZE - 1, SIZE, INT32_MAX};
    for (size_t i = 0; i < MR_COUNT(silent); i++) {
        size_t length = 1;
        assert_string_equal(mr_tokenizer_text(pico, silent[i], &length), "");
        assert_int_equal(length, 0);
    }
    for (moraine_token token = -1; token <= SIZE; token++)
        assert_int_equal(mr_tokenizer_is_stop(pico, token), token == IM_END || token == END_OF_TEXT);
}

static void bytes_that_are_not_utf8_survive(void **state) {
    (void)state;
    const mr_text texts[] = {
        TEXT("\xff"),
        TEXT("caf\xe9 au lait"),
        TEXT("cut \xf0\x9f\x9a"),
        TEXT("\xc0\xaf\xe0\x80\xaf"),
        TEXT("\xed\xa0\x80"),
        TEXT("\xf4\x90\x80\x80"),
        TEXT("a\0b\0"),
        TEXT("\xe2<|im_end|>\x80"),
    };
    for (size_t i = 0; i < MR_COUNT(texts); i++) {
        moraine_tokens tokens = encode(texts[i], true);
        assert_decodes_to(&tokens, texts[i]);
        moraine_tokens_free(&tokens);
    }
}

static void assert_normalises_to(mr_text text, mr_text expected) {
    mr_buffer normal = {0};
    assert_ok(mr_nfc_append(&normal, text, &error));
    assert_true(mr_text_equal(mr_buffer_text(&normal), expected));
    mr_buffer_free(&normal);
}

static void normalises_as_utf8proc_does(void **state) {
    (void)state;
    /* Starters, among them Hangul, exclusions and singletons; then marks of several classes. */
    static const int32_t codes[] = {'a',    'e',    '<',   ' ',   0xe9,  0x17f,  0x1100, 0x1161, 0x11a8,
                                    0xac00, 0x212b, 0x958, 0x9c7, 0x9be, 0x1f82, 0x4e2d, 0x300,  0x301,
                                    0x307,  0x323,  0x327, 0x338, 0x344, 0x345,  0xf73,  0x3099};
    enum { STARTERS = 16, MARKS = MR_COUNT(codes) - STARTERS };
    for (uint64_t trial = 0; trial < 2000; trial++) {
        uint8_t text[64 * 4 + 1];
        size_t length = 0;
        for (uint64_t i = 0; i < trial % 64; i++) {
            uint64_t random = mr_random_at(trial, i);
            bool marks_only = trial % 3 == 0 && i > 0;
            int32_t code = marks_only ? codes[STARTERS + random % MARKS] : codes[random % MR_COUNT(codes)];
            length += (size_t)utf8proc_encode_char(code, text + length);
        }
        text[length] = 0;
        char *expected = (char *)utf8proc_NFC(text);
        assert_normalises_to((mr_text){(char *)text, length}, mr_text_of(expected));
        free(expected);
    }
    assert_normalises_to(TEXT("\uac00\u11a7"), TEXT("\uac00\u11a7"));
    for (int run = 0; run < 24; run++) { /* of ASCII, which is skipped in words */
        char text[64], composed[64];
        snprintf(text, sizeof text, "e\u0301%*se\u0301", run, "");
        snprintf(composed, sizeof composed, "\u00e9%*s\u00e9", run, "");
        assert_normalises_to(mr_text_of(text), mr_text_of(composed));
    }
}

static double seconds_for(const char *unit, size_t bytes) {
    mr_buffer text = {0};
    while (text.length < bytes && !text.failed)
        mr_buffer_add(&text, unit);
    clock_t start = clock();
    moraine_tokens tokens = encode(mr_buffer_text(&text), true);
    double seconds = (double)(clock() - start) / CLOCKS_PER_SEC;
    assert_true(tokens.count >= bytes / 16);
    moraine_tokens_free(&tokens);
    mr_buffer_free(&text);
    return seconds;
}

/* 32 times the text would take 1,024 times as long if anything were quadratic. */
static void time_is_linear(void **state) {
    (void)state;
    const char *const units[] = {"l", " ", "\n",    " \n",  "\u0301\u0323",
                                 "7", "=", "<|im_", "\xff", "\u1100\u1161"};
    for (size_t i = 0; i < MR_COUNT(units); i++) {
        double small = seconds_for(units[i], 2 * MR_MIB / 32), large = seconds_for(units[i], 2 * MR_MIB);
        if (large > 4 * 32 * small + 0.1)
            fail_with("unit %zu takes %.4f s for 64 KiB and %.2f s for 2 MiB", i, small, large);
    }
}

/* Words of a few tokens' bytes, so that many merges compete across the windows' edges. */
static void windows_change_no_token(void **state) {
    (void)state;
    mr_gguf *gguf;
    mr_vocabulary vocabulary = {0};
    mr_merges merges = {0};
    assert_ok(mr_gguf_open(PICO(1), &gguf, &error));
    assert_ok(mr_vocabulary_read(&vocabulary, gguf, &error));
    assert_ok(mr_merges_read(&merges, &vocabulary, gguf, &error));
    for (uint64_t trial = 0; trial < 3000; trial++) {
        mr_buffer word = {0};
        for (uint64_t i = 0; i < 60; i++) {
            const uint64_t choice = mr_random_at(trial, i) % (1 + trial % 5);
            const mr_text part =
                mr_vocabulary_text(&vocabulary, (moraine_token)(mr_random_at(~trial, choice) % END_OF_TEXT));
            mr_buffer_append(&word, mr_text_skip(part, trial % 2 && part.length > 1));
        }
        mr_merge_scratch scratch[2] = {{.window = word.length}, {.window = 1 + trial % 23}};
        moraine_tokens tokens[2] = {{0}};
        for (int i = 0; i < 2; i++)
            assert_ok(mr_merges_encode(&merges, &vocabulary, mr_buffer_text(&word), SIZE_MAX, &scratch[i],
                                       &tokens[i], &error));
        assert_int_equal(tokens[1].count, tokens[0].count);
        assert_memory_equal(tokens[1].ids, tokens[0].ids, tokens[0].count * sizeof *tokens[0].ids);
        for (int i = 0; i < 2; i++) {
            moraine_tokens_free(&tokens[i]);
            mr_merge_scratch_free(&scratch[i]);
        }
        mr_buffer_free(&word);
    }
    mr_merges_free(&merges);
    mr_vocabulary_free(&vocabulary);
    mr_gguf_close(gguf);
}

static void stops_soon_after_the_limit(void **state) {
    (void)state;
    const char *const units[] = {"q", "word ", "\xff", "<|im_end|>"};
    for (size_t i = 0; i < MR_COUNT(units); i++) {
        mr_buffer text = {0};
        while (text.length < MR_MIB / 8 && !text.failed)
            mr_buffer_add(&text, units[i]);
        moraine_tokens tokens = {0};
        assert_ok(mr_tokenizer_encode_within(pico, text.data, text.length, true, 100, &tokens, &error));
        assert_in_range(tokens.count, 101, 101 + MR_MERGE_WINDOW);
        moraine_tokens_free(&tokens);
        mr_buffer_free(&text);
    }
}

/* Builds a tokenizer from pico with `replacement` written `offset` bytes after the first `anchor`. */
static void assert_refused(mr_text anchor, size_t offset, mr_text replacement, const char *complaint) {
    mr_file first, second;
    assert_ok(mr_file_open(&first, PICO(1), &error));
    assert_ok(mr_file_open(&second, PICO(2), &error));
    const uint8_t *found = memmem(first.data, first.size, anchor.data, anchor.length);
    uint8_t *copy = allocate(first.size, 1);
    assert_non_null(found);
    memcpy(copy, first.data, first.size);
    memcpy(copy + (found - first.data) + offset, replacement.data, replacement.length);

    const mr_gguf_image images[] = {{"edited.gguf", copy, first.size},
                                    {"table.gguf", second.data, second.size}};
    mr_gguf *gguf;
    mr_tokenizer *tokenizer = NULL;
    assert_ok(mr_gguf_open_memory(images, 2, &gguf, &error));
    moraine_error error;
    assert_int_not_equal(mr_tokenizer_new(gguf, &tokenizer, &error), MORAINE_OK);
    if (!strstr(error.message, "edited.gguf") || !strstr(error.message, complaint))
        fail_with("expected \"%s\" in \"%s\"", complaint, error.message);
    mr_gguf_close(gguf);
    free(copy);
    mr_file_close(&first);
    mr_file_close(&second);
}

static void refuses_bad_metadata(void **state) {
    (void)state;
    enum { TYPE = 4, ARRAY_HEAD = 4 + 4 + 8, LENGTH = 8 };
    mr_text tokens = TEXT("tokenizer.ggml.tokens"), types = TEXT("tokenizer.ggml.token_type"),
            merges = TEXT("tokenizer.ggml.merges"), end = TEXT("tokenizer.ggml.eos_token_id");
    assert_refused(TEXT("gpt2"), 0, TEXT("bert"), "tokenizer.ggml.model is 'bert'");
    assert_refused(TEXT("qwen35"), 0, TEXT("falcon"), "tokenizer.ggml.pre is 'falcon'");
    assert_refused(tokens, 0, TEXT("X"), "tokenizer.ggml.tokens");
    assert_refused(types, 0, TEXT("X"), "tokenizer.ggml.token_type");
    assert_refused(merges, 0, TEXT("X"), "tokenizer.ggml.merges");
    assert_refused(tokens, tokens.length + ARRAY_HEAD + LENGTH, TEXT(" "),
                   "token 0 is not in the byte-level");
    assert_refused(tokens, tokens.length + ARRAY_HEAD + LENGTH, TEXT("#"), "no token for byte 33");
    assert_refused(types, types.length + ARRAY_HEAD, TEXT("\x09"), "token 0 has the unknown type 9");
    assert_refused(merges, merges.length + ARRAY_HEAD + LENGTH, TEXT("~~~"), "merge 0, '~~~");
    assert_refused(end, end.length + TYPE, TEXT("\x00\x05"), "tokenizer.ggml.eos_token_id");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(matches_the_golden_cases),    cmocka_unit_test(spellings_stay_text_unless_special),
        cmocka_unit_test(describes_single_tokens),     cmocka_unit_test(bytes_that_are_not_utf8_survive),
        cmocka_unit_test(normalises_as_utf8proc_does), cmocka_unit_test(time_is_linear),
        cmocka_unit_test(windows_change_no_token),     cmocka_unit_test(stops_soon_after_the_limit),
        cmocka_unit_test(refuses_bad_metadata),
    };
    return cmocka_run_group_tests(tests, open_pico, close_pico);
}
