/* Building the tries and the masks of plain tokens from the sorted vocabulary. */
#include "base/numbers.h"
#include "grammar/trie.h"

#include <stdlib.h>

typedef struct word {
    mr_text text; /* first, for mr_text_compare */
    moraine_token token;
} word;

/* The characters that `text` starts, or 0 if it is not plain. */
static size_t plain_characters(mr_text text) {
    size_t count = 0;
    for (; text.length; count++) {
        int32_t code;
        text = mr_text_skip(text, mr_utf8_next(text, &code));
        if (code != MR_UTF8_CUT_SHORT && (code < ' ' || code == '"' || code == '\\'))
            return 0;
    }
    return count <= MR_PLAIN_CHARACTERS ? count : 0;
}

static size_t shared_bytes(const word *words, size_t index) {
    mr_text before = index ? words[index - 1].text : (mr_text){0}, text = words[index].text;
    size_t shared = 0;
    while (shared < MR_MIN(before.length, text.length) && before.data[shared] == text.data[shared])
        shared++;
    return shared;
}

static bool build(mr_trie *trie, word *words, size_t count) {
    qsort(words, count, sizeof *words, mr_text_compare);
    size_t nodes = 1;
    for (size_t i = 0; i < count; i++)
        nodes += words[i].text.length - shared_bytes(words, i);
    if (!(trie->nodes = calloc(nodes, sizeof *trie->nodes)))
        return false;
    uint32_t path[MR_TOKEN_BYTES] = {0};
    size_t depth = 0;
    for (size_t i = 0; i <= count; i++) {
        size_t shared = i < count ? shared_bytes(words, i) : 0;
        while (depth > shared)
            trie->nodes[path[--depth]].after = trie->count;
        for (; i < count && depth < words[i].text.length; depth++) {
            path[depth] = trie->count;
            trie->nodes[trie->count++] = (mr_trie_node){
                .token = depth + 1 == words[i].text.length ? words[i].token : -1,
                .byte = (uint8_t)words[i].text.data[depth],
                .depth = (uint8_t)depth,
            };
        }
    }
    return true;
}

/* `words` has room for all: the plain ones fill it from the front and the others from the back. */
static bool arrange(mr_vocab_trie *v, const mr_text *texts, word *words) {
    size_t plain = 0, other = v->vocabulary;
    for (moraine_token token = 0; token < (moraine_token)v->vocabulary; token++) {
        size_t characters = plain_characters(texts[token]);
        if (characters) {
            mr_mask_set(v->plain_masks + characters * v->words, token);
            words[plain++] = (word){texts[token], token};
        } else if (texts[token].length && texts[token].length <= MR_TOKEN_BYTES) {
            words[--other] = (word){texts[token], token};
        }
    }
    for (size_t i = 0; i < MR_PLAIN_CHARACTERS * v->words; i++)
        v->plain_masks[v->words + i] |= v->plain_masks[i];
    return build(&v->plain, words, plain) && build(&v->other, words + other, v->vocabulary - other);
}

moraine_status mr_vocab_trie_of(const mr_text *texts, uint32_t count, mr_vocab_trie **vocab,
                                moraine_error *error) {
    mr_vocab_trie *v = calloc(1, sizeof *v);
    word *words = calloc(count, sizeof *words);
    if (v) {
        *v = (mr_vocab_trie){.vocabulary = count, .words = mr_divide_up(count, 64)};
        v->plain_masks = calloc((MR_PLAIN_CHARACTERS + 1) * v->words, sizeof *v->plain_masks);
    }
    bool made = v && words && v->plain_masks && arrange(v, texts, words);
    free(words);
    if (!made) {
        mr_vocab_trie_free(v);
        return mr_fail_memory(error, "the vocabulary");
    }
    *vocab = v;
    return MORAINE_OK;
}

bool mr_token_is_added(const moraine_model *model, moraine_token token) {
    mr_text text = mr_token_text(model, token);
    char spelling[MR_TOKEN_BYTES + 1];
    if (!text.length || text.length > MR_TOKEN_BYTES)
        return false;
    memcpy(spelling, text.data, text.length);
    spelling[text.length] = 0;
    return moraine_token_find(model, spelling) == token;
}

moraine_status mr_vocab_trie_new(const moraine_model *model, mr_vocab_trie **vocab, moraine_error *error) {
    uint32_t count = moraine_model_describe(model)->vocabulary;
    mr_text *texts = calloc(count, sizeof *texts);
    if (!texts)
        return mr_fail_memory(error, "the vocabulary");
    for (moraine_token token = 0; token < (moraine_token)count; token++)
        if (!mr_token_is_added(model, token))
            texts[token] = mr_token_text(model, token);
    moraine_status status = mr_vocab_trie_of(texts, count, vocab, error);
    if (status == MORAINE_OK)
        (*vocab)->model = model;
    free(texts);
    return status;
}

void mr_vocab_trie_free(mr_vocab_trie *vocab) {
    if (!vocab)
        return;
    free(vocab->plain.nodes);
    free(vocab->other.nodes);
    free(vocab->plain_masks);
    free(vocab);
}
