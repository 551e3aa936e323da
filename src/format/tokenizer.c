/* Text is cut at added tokens, normalised to NFC, split into pieces by a regular expression, and each piece
 * is merged from its bytes. */
#include "format/tokenizer.h"

#include "base/numbers.h"
#include "base/work.h"
#include "format/merges.h"
#include "format/nfc.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdatomic.h>
#include <stdlib.h>

/* Unicode's White_Space. PCRE2's \s would add U+180E. */
#define SPACE                                                                                                \
    "\\t-\\r \\x{85}\\x{a0}\\x{1680}\\x{2000}-\\x{200a}\\x{2028}\\x{2029}\\x{202f}\\x{205f}\\x{3000}"

/* Qwen's pre-tokenizer `qwen35`. Every character matches some alternative. Those that backtrack do so once
 * over a run of spaces, which the same match or the next then consumes. */
static const char piece_pattern[] = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
                                    "|[^\\r\\n\\p{L}\\p{N}]?[\\p{L}\\p{M}]++"
                                    "|\\p{N}"
                                    "| ?[^" SPACE "\\p{L}\\p{M}\\p{N}]++[\\r\\n]*+"
                                    "|[" SPACE "]*[\\r\\n]++"
                                    "|[" SPACE "]+(?![^" SPACE "])"
                                    "|[" SPACE "]++";

#define MAX_TEXT_BYTES MR_GIB /* NFC at most triples it, so positions fit 32 bits */

enum {
    BATCH_BYTES = 4096, /* after which no further piece joins a batch */
    PIECE_STEPS = 12,   /* of work, for a piece that is one token */
};

struct mr_tokenizer {
    mr_vocabulary vocabulary;
    mr_merges merges;
    /* By token: its text has been seen to merge into that token alone, as nearly every token's does. Most
     * pieces are one token, and every request brings its whole conversation again. */
    atomic_bool *merges_whole;
    pcre2_code *pattern;
    pcre2_match_context *limits;
    moraine_token stops[5]; /* -1 where the file has none */
    bool composes;          /* normalises to NFC */
};

/* ---- Building ---- */

static moraine_status require_text(const mr_gguf *gguf, const char *key, const char *expected,
                                   moraine_error *error) {
    mr_text value;
    MR_TRY(mr_gguf_get_text(gguf, key, &value, error));
    if (mr_text_is(value, expected))
        return MORAINE_OK;
    return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                   "%s: %s is '%.*s', but Moraine supports only '%s': use another release",
                   mr_gguf_path(gguf), key, (int)MR_MIN(value.length, 60), value.data, expected);
}

static moraine_status compile_pattern(mr_tokenizer *t, moraine_error *error) {
    int problem;
    PCRE2_SIZE offset;
    t->pattern = pcre2_compile((PCRE2_SPTR)piece_pattern, PCRE2_ZERO_TERMINATED, PCRE2_UTF | PCRE2_ANCHORED,
                               &problem, &offset, NULL);
    if (!t->pattern && problem == PCRE2_ERROR_HEAP_FAILED)
        return mr_fail_memory(error, "the tokenizer");
    if (!t->pattern)
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "PCRE2 refuses the tokenizer's pattern (error %d): it must be built with Unicode",
                       problem);
    pcre2_jit_compile(t->pattern, PCRE2_JIT_COMPLETE); /* where that fails, matching is interpreted */
    t->limits = pcre2_match_context_create(NULL);
    if (!t->limits)
        return mr_fail_memory(error, "the tokenizer");
    pcre2_set_match_limit(t->limits, UINT32_MAX); /* the default gives up on megabytes of spaces */
    return MORAINE_OK;
}

/* The keys with which llama.cpp would read or write other tokens than Qwen's tokenizer does. */
static moraine_status read_options(mr_tokenizer *t, const mr_gguf *gguf, moraine_error *error) {
    static const char *const unsupported[] = {
        "tokenizer.ggml.add_bos_token",        "tokenizer.ggml.add_eos_token",
        "tokenizer.ggml.add_space_prefix",     "tokenizer.ggml.remove_extra_whitespaces",
        "tokenizer.ggml.normalizer.lowercase", "tokenizer.ggml.normalizer.strip_accents"};
    static const char suppress_key[] = "tokenizer.ggml.suppress_tokens",
                      nfc_key[] = "tokenizer.ggml.normalizer.nfc";
    for (size_t i = 0; i < MR_COUNT(unsupported); i++)
        MR_TRY(mr_gguf_expect(gguf, unsupported[i], false, error));
    mr_gguf_integers suppressed = {0};
    if (mr_gguf_has(gguf, suppress_key))
        MR_TRY(mr_gguf_get_integers(gguf, suppress_key, &suppressed, error));
    if (suppressed.count)
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "%s: %s lists %u tokens, and Moraine supports none: use another release",
                       mr_gguf_path(gguf), suppress_key, suppressed.count);
    int64_t composes = true;
    if (mr_gguf_has(gguf, nfc_key))
        MR_TRY(mr_gguf_get_integer(gguf, nfc_key, false, true, &composes, error));
    t->composes = composes;
    return MORAINE_OK;
}

static moraine_status read_stops(mr_tokenizer *t, const mr_gguf *gguf, moraine_error *error) {
    static const char *const keys[] = {"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id",
                                       "tokenizer.ggml.eom_token_id"};
    t->stops[0] = mr_tokenizer_find(t, "<|im_end|>");
    t->stops[1] = mr_tokenizer_find(t, "<|endoftext|>");
    for (size_t i = 0; i < MR_COUNT(keys); i++) {
        int64_t end = -1;
        if (mr_gguf_has(gguf, keys[i]))
            MR_TRY(mr_gguf_get_integer(gguf, keys[i], 0, t->vocabulary.size - 1, &end, error));
        t->stops[2 + i] = (moraine_token)end;
    }
    return MORAINE_OK;
}

static moraine_status build(mr_tokenizer *t, const mr_gguf *gguf, moraine_error *error) {
    MR_TRY(require_text(gguf, "tokenizer.ggml.model", "gpt2", error));
    MR_TRY(require_text(gguf, "tokenizer.ggml.pre", "qwen35", error));
    MR_TRY(read_options(t, gguf, error));
    MR_TRY(mr_vocabulary_read(&t->vocabulary, gguf, error));
    MR_TRY(mr_merges_read(&t->merges, &t->vocabulary, gguf, error));
    if (!(t->merges_whole = calloc(t->vocabulary.size, sizeof *t->merges_whole)))
        return mr_fail_memory(error, "the tokenizer");
    MR_TRY(read_stops(t, gguf, error));
    return compile_pattern(t, error);
}

moraine_status mr_tokenizer_new(const mr_gguf *gguf, mr_tokenizer **tokenizer, moraine_error *error) {
    mr_tokenizer *t = calloc(1, sizeof *t);
    if (!t)
        return mr_fail_memory(error, "the tokenizer");
    moraine_status status = build(t, gguf, error);
    if (status == MORAINE_OK)
        *tokenizer = t;
    else
        mr_tokenizer_free(t);
    return status;
}

void mr_tokenizer_free(mr_tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    mr_vocabulary_free(&tokenizer->vocabulary);
    mr_merges_free(&tokenizer->merges);
    free(tokenizer->merges_whole);
    pcre2_code_free(tokenizer->pattern);
    pcre2_match_context_free(tokenizer->limits);
    free(tokenizer);
}

/* ---- Single tokens ---- */

const char *mr_tokenizer_text(const mr_tokenizer *tokenizer, moraine_token token, size_t *length) {
    bool known = token >= 0 && (uint32_t)token < tokenizer->vocabulary.size;
    mr_text text = known ? mr_vocabulary_text(&tokenizer->vocabulary, token) : mr_text_of("");
    if (length)
        *length = text.length;
    return text.data;
}

moraine_token mr_tokenizer_find(const mr_tokenizer *tokenizer, const char *spelling) {
    mr_text text = mr_text_of(spelling);
    const mr_added_token *added = mr_vocabulary_match_added(&tokenizer->vocabulary, text);
    return added && added->spelling.length == text.length ? added->id : -1;
}

bool mr_tokenizer_is_stop(const mr_tokenizer *tokenizer, moraine_token token) {
    for (size_t i = 0; token >= 0 && i < MR_COUNT(tokenizer->stops); i++)
        if (token == tokenizer->stops[i])
            return true;
    return false;
}

/* ---- Encoding ---- */

typedef struct encoder {
    const mr_tokenizer *tokenizer;
    moraine_tokens *tokens;
    size_t max;
    moraine_error *error;
    pcre2_match_data *match;
    mr_buffer normal;
    mr_merge_scratch scratch;
} encoder;

/* Takes at least one piece off `*text`, and at most MR_FIND_BATCH. */
static moraine_status split_batch(encoder *e, mr_text *text, mr_text *pieces, size_t *count) {
    const mr_tokenizer *t = e->tokenizer;
    const PCRE2_SIZE *match = pcre2_get_ovector_pointer(e->match);
    for (size_t bytes = 0; text->length && *count < MR_FIND_BATCH && bytes < BATCH_BYTES; bytes += match[1]) {
        const int result = pcre2_match(t->pattern, (PCRE2_SPTR)text->data, text->length, 0,
                                       PCRE2_NO_UTF_CHECK, e->match, t->limits);
        if (result < 0)
            return mr_fail(e->error, MORAINE_ERROR_MEMORY, "PCRE2 cannot split the text (error %d)", result);
        pieces[(*count)++] = (mr_text){text->data, match[1]};
        *text = mr_text_skip(*text, match[1]);
    }
    return mr_work_step(PIECE_STEPS * *count) ? MORAINE_OK : mr_fail_cancelled(e->error);
}

/* `token` has the piece's bytes, or is -1. */
static moraine_status encode_piece(encoder *e, mr_text piece, moraine_token token) {
    const mr_tokenizer *t = e->tokenizer;
    if (token >= 0 && atomic_load_explicit(&t->merges_whole[token], memory_order_relaxed))
        return moraine_tokens_append(e->tokens, &token, 1, e->error);
    const size_t before = e->tokens->count;
    MR_TRY(mr_merges_encode(&t->merges, &t->vocabulary, piece, e->max, &e->scratch, e->tokens, e->error));
    if (e->tokens->count > before && e->tokens->ids[before] == token)
        atomic_store_explicit(&t->merges_whole[token], true, memory_order_relaxed);
    return MORAINE_OK;
}

/* `text` is valid UTF-8 without added tokens. */
static moraine_status encode_characters(encoder *e, mr_text text) {
    const mr_tokenizer *t = e->tokenizer;
    e->normal.length = 0;
    if (t->composes) {
        MR_TRY(mr_nfc_append(&e->normal, text, e->error));
        text = mr_buffer_text(&e->normal);
    }
    while (text.length && e->tokens->count <= e->max) {
        mr_text pieces[MR_FIND_BATCH];
        moraine_token ids[MR_FIND_BATCH];
        size_t count = 0;
        MR_TRY(split_batch(e, &text, pieces, &count));
        mr_vocabulary_find(&t->vocabulary, pieces, count, ids);
        for (size_t i = 0; i < count && e->tokens->count <= e->max; i++)
            MR_TRY(encode_piece(e, pieces[i], ids[i]));
    }
    return MORAINE_OK;
}

/* How many of the first bytes, up to a batch's, are ASCII and start no added token. */
static size_t plain_bytes(const mr_vocabulary *vocabulary, mr_text text) {
    const uint8_t *bytes = (const uint8_t *)text.data;
    const uint32_t *start = vocabulary->added_start;
    size_t count = 0;
    while (count < MR_MIN(text.length, BATCH_BYTES) && bytes[count] < 0x80 &&
           start[bytes[count]] == start[bytes[count] + 1])
        count++;
    return count;
}

static moraine_status encode(encoder *e, mr_text text, bool special) {
    const mr_vocabulary *vocabulary = &e->tokenizer->vocabulary;
    size_t start = 0; /* of the characters that are not encoded yet */
    for (size_t at = 0; at < text.length;) {
        if (e->tokens->count > e->max)
            return MORAINE_OK;
        const mr_text rest = mr_text_skip(text, at);
        const size_t plain = plain_bytes(vocabulary, rest);
        if (!mr_work_step(1 + plain / 8))
            return mr_fail_cancelled(e->error);
        at += plain;
        if (plain)
            continue;
        const mr_added_token *added = special ? mr_vocabulary_match_added(vocabulary, rest) : NULL;
        int32_t code;
        size_t size = mr_utf8_next(rest, &code);
        if (!added && code >= 0) {
            at += size;
            continue;
        }
        MR_TRY(encode_characters(e, (mr_text){text.data + start, at - start}));
        const moraine_token *token = added ? &added->id : &vocabulary->byte_tokens[(unsigned char)*rest.data];
        MR_TRY(moraine_tokens_append(e->tokens, token, 1, e->error));
        start = at += added ? added->spelling.length : 1;
    }
    return encode_characters(e, mr_text_skip(text, start));
}

moraine_status mr_tokenizer_encode(const mr_tokenizer *tokenizer, const char *text, size_t length,
                                   bool special, moraine_tokens *tokens, moraine_error *error) {
    return mr_tokenizer_encode_within(tokenizer, text, length, special, SIZE_MAX, tokens, error);
}

moraine_status mr_tokenizer_encode_within(const mr_tokenizer *tokenizer, const char *text, size_t length,
                                          bool special, size_t max, moraine_tokens *tokens,
                                          moraine_error *error) {
    if (length == 0)
        return MORAINE_OK;
    if (length > MAX_TEXT_BYTES)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "a text of %zu bytes is over the tokenizer's limit of 1 GiB", length);
    encoder e = {.tokenizer = tokenizer,
                 .tokens = tokens,
                 .max = max,
                 .error = error,
                 .match = pcre2_match_data_create(1, NULL)};
    if (!e.match)
        return mr_fail_memory(error, "tokenizing");
    size_t before = tokens->count;
    moraine_status status = encode(&e, (mr_text){text, length}, special);
    if (status != MORAINE_OK)
        tokens->count = before;
    pcre2_match_data_free(e.match);
    mr_buffer_free(&e.normal);
    mr_merge_scratch_free(&e.scratch);
    return status;
}
