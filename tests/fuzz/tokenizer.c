/* Vocabularies, and text through them and back. */
#include "format/tokenizer.h"

#include "engine/engine.h"
#include "format/merges.h"
#include "writer.h"

#include <utf8proc.h>

static mr_text text_of(const mr_tokenizer *tokenizer, moraine_token token) {
    mr_text text;
    text.data = mr_tokenizer_text(tokenizer, token, &text.length);
    return text;
}

/* By utf8proc alone. Bytes that are not UTF-8 stay, and so does U+11A7, which utf8proc 2.8 can drop. */
static mr_buffer normalised(mr_text text, utf8proc_option_t form) {
    mr_buffer out = {0};
    while (text.length) {
        size_t run = 0, size = 0;
        for (int32_t code = 0; run < text.length; run += size, size = 0)
            if ((size = mr_utf8_next(mr_text_skip(text, run), &code)) && (code < 0 || code == 0x11a7))
                break;
        uint8_t *normal = NULL;
        const utf8proc_ssize_t length =
            utf8proc_map((const uint8_t *)text.data, (utf8proc_ssize_t)run, &normal, form | UTF8PROC_STABLE);
        require(length >= 0);
        mr_buffer_append(&out, (mr_text){(const char *)normal, (size_t)length});
        mr_buffer_append(&out, (mr_text){text.data + run, size});
        free(normal);
        text = mr_text_skip(text, run + size);
    }
    return out;
}

static bool same_and_free(mr_buffer a, mr_buffer b) {
    const bool same = mr_text_equal(mr_buffer_text(&a), mr_buffer_text(&b));
    mr_buffer_free(&a);
    mr_buffer_free(&b);
    return same;
}

/* The tokens spell the text, in its normal form. An added token parts what would otherwise be composed. */
static void round_trip(const mr_tokenizer *tokenizer, mr_text text, bool special) {
    moraine_tokens tokens = {0};
    require_ok(mr_tokenizer_encode(tokenizer, text.data, text.length, special, &tokens, &error));
    mr_buffer spelt = {0};
    for (size_t i = 0; i < tokens.count; i++) {
        const mr_text piece = text_of(tokenizer, tokens.ids[i]);
        require(piece.length && !piece.data[piece.length]);
        require(special || mr_tokenizer_find(tokenizer, piece.data) != tokens.ids[i]);
        mr_buffer_append(&spelt, piece);
    }
    if (special) {
        require(!is_utf8(mr_buffer_text(&spelt)) || !is_utf8(text) ||
                same_and_free(normalised(mr_buffer_text(&spelt), UTF8PROC_DECOMPOSE),
                              normalised(text, UTF8PROC_DECOMPOSE)));
        mr_buffer_free(&spelt);
    } else {
        require(same_and_free(spelt, normalised(text, UTF8PROC_COMPOSE)));
    }
    moraine_tokens_free(&tokens);
}

static void plain_text(mr_text input) {
    round_trip(pico()->tokenizer, input, false);
}

static void special_text(mr_text input) {
    round_trip(pico()->tokenizer, input, true);
}

/* Joins the leftmost pair of the earliest merge that applies. A space precedes and follows each part. */
static bool merge_once(char *parts, mr_text merges) {
    while (merges.length) {
        const mr_text merge = take_until(&merges, '\n');
        for (char *part = parts; *part; part++) {
            if (*part == ' ' && mr_text_starts(mr_text_of(part + 1), merge) &&
                part[1 + merge.length] == ' ') {
                char *gap = strchr(part + 1, ' ');
                memmove(gap, gap + 1, strlen(gap));
                return true;
            }
        }
    }
    return false;
}

/* The text's first letters are one piece, which must be cut as the slowest merging cuts it. */
static void check_merges(const mr_tokenizer *tokenizer, mr_text merges, mr_text text) {
    char parts[2 * 40 + 2] = " ";
    size_t length = 0;
    for (; length < MR_MIN(text.length, 40) && text.data[length] >= 'a' && text.data[length] <= 'z'; length++)
        memcpy(parts + 1 + 2 * length, (char[]){text.data[length], ' '}, 2);
    while (merge_once(parts, merges))
        continue;
    moraine_tokens tokens = {0};
    require_ok(mr_tokenizer_encode(tokenizer, text.data, length, false, &tokens, &error));
    mr_text expected = mr_text_of(parts + 1);
    for (size_t i = 0; i < tokens.count; i++)
        require(mr_text_equal(text_of(tokenizer, tokens.ids[i]), take_until(&expected, ' ')));
    require(!expected.length);
    moraine_tokens_free(&tokens);
}

/* A long word is merged a window at a time, and the window's size makes no difference. */
static void check_windows(const mr_gguf *gguf, mr_text word) {
    static const size_t windows[] = {0, 1, 3, 17};
    mr_vocabulary vocabulary = {0};
    mr_merges merges = {0};
    moraine_tokens tokens[MR_COUNT(windows)] = {0};
    require_ok(mr_vocabulary_read(&vocabulary, gguf, &error));
    require_ok(mr_merges_read(&merges, &vocabulary, gguf, &error));
    word.length = MR_MIN(word.length, 400);
    for (size_t i = 0; i < MR_COUNT(windows); i++) {
        mr_merge_scratch scratch = {.window = windows[i]};
        require_ok(mr_merges_encode(&merges, &vocabulary, word, SIZE_MAX, &scratch, &tokens[i], &error));
        mr_merge_scratch_free(&scratch);
        require(tokens[i].count == tokens[0].count);
        require(!word.length ||
                !memcmp(tokens[i].ids, tokens[0].ids, tokens[0].count * sizeof(moraine_token)));
    }
    for (size_t i = 0; i < MR_COUNT(windows); i++)
        moraine_tokens_free(&tokens[i]);
    mr_merges_free(&merges);
    mr_vocabulary_free(&vocabulary);
}

static void load(mr_text bytes, const mr_text *merges, mr_text text) {
    const mr_gguf_image image = {"the input", exact_copy(bytes), bytes.length};
    mr_gguf *gguf = NULL;
    mr_tokenizer *tokenizer = NULL;
    moraine_error error = {0};
    if (accepted(mr_gguf_open_memory(&image, 1, &gguf, &error), &error)) {
        if (accepted(mr_tokenizer_new(gguf, &tokenizer, &error), &error))
            check_windows(gguf, text);
        mr_gguf_close(gguf);
    }
    free((void *)image.data);
    if (!tokenizer)
        return;
    round_trip(tokenizer, text, false);
    round_trip(tokenizer, text, true);
    if (merges)
        check_merges(tokenizer, *merges, text);
    mr_tokenizer_free(tokenizer);
}

static void load_lists(mr_text tokens, mr_text merges, mr_text text) {
    mr_buffer file = {0};
    put_start(&file, 0, VOCABULARY_KEYS);
    put_vocabulary(&file, tokens, merges);
    load(mr_buffer_text(&file), &merges, text);
    mr_buffer_free(&file);
}

/* Tokens and merges as put_vocabulary takes them, and a text. */
static void listed_vocabulary(mr_text input) {
    const mr_text tokens = take_until(&input, 0), merges = take_until(&input, 0);
    load_lists(tokens, merges, input);
}

/* Pairs of bytes that each merge two earlier tokens, from a, b and c on; and bytes that pick a word's tokens.
 */
static void any_merges(mr_text input) {
    mr_buffer fields[3] = {0};
    mr_text parts[64] = {mr_text_of("a"), mr_text_of("b"), mr_text_of("c")};
    char joined[MR_COUNT(parts)][16];
    size_t count = 3;
    for (mr_text pairs = take_until(&input, 0); pairs.length && count < MR_COUNT(parts);) {
        const mr_text left = parts[take_byte(&pairs) % count], right = parts[take_byte(&pairs) % count];
        if (left.length + right.length > sizeof *joined)
            continue;
        memcpy((char *)memcpy(joined[count], left.data, left.length) + left.length, right.data, right.length);
        parts[count] = (mr_text){joined[count], left.length + right.length};
        const mr_text token[] = {mr_text_of("1"), parts[count++], mr_text_of("\n"), {0}},
                      merge[] = {left, mr_text_of(" "), right, mr_text_of("\n")};
        for (size_t i = 0; i < MR_COUNT(merge); i++) {
            mr_buffer_append(&fields[0], token[i]);
            mr_buffer_append(&fields[1], merge[i]);
        }
    }
    while (input.length && fields[2].length < 400)
        mr_buffer_append(&fields[2], parts[take_byte(&input) % count]);
    load_lists(mr_buffer_text(&fields[0]), mr_buffer_text(&fields[1]), mr_buffer_text(&fields[2]));
    for (size_t i = 0; i < MR_COUNT(fields); i++)
        mr_buffer_free(&fields[i]);
}

static void vocabulary_file(mr_text input) {
    load(input, NULL, mr_text_of("abab <|im_end|>\xff\xc3\xa9"));
}

static void generate(fuzz_seeds *seeds) {
    mr_buffer file = {0};
    put_start(&file, 0, VOCABULARY_KEYS + 1);
    put_key(&file, mr_text_of("tokenizer.ggml.eos_token_id"), MR_GGUF_U32);
    put_number(&file, 258, 4);
    put_vocabulary(&file, mr_text_of("1ab\n1abab\n3<|im_end|>\n5"), mr_text_of("a b\nab ab"));
    seeds_add(seeds, '3', mr_buffer_text(&file));
    mr_buffer_free(&file);
}

const fuzz_target tokenizer_target = {
    "tokenizer", {plain_text, special_text, listed_vocabulary, vocabulary_file, any_merges}, generate, 2000};
