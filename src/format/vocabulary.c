/* Reads the tokenizer's vocabulary from a GGUF, and indexes it by bytes. */
#include "format/vocabulary.h"

#include "base/hash.h"
#include "base/numbers.h"

#include <stdlib.h>

enum { ORDINARY = 1, CONTROL = 3, USER_DEFINED = 4, UNUSED = 5 }; /* tokenizer.ggml.token_type */
enum { MAX_TEXT_BYTES = 1 << 30 };

/* A slot holds 1 + id in these bits, and above them a tag from the hash that spares most comparisons. */
#define ID_MASK 0xffffffU

/* Bytes 33-126, 161-172 and 174-255 are spelt as themselves, and the other 68 in order from U+0100. */
static int byte_of(int32_t code) {
    if (code < 0x100)
        return (code >= 33 && code <= 126) || (code >= 161 && code != 173) ? code : -1;
    int index = code - 0x100;
    return index <= 32 ? index : index < 67 ? index - 33 + 127 : index == 67 ? 173 : -1;
}

bool mr_decode_gpt2_bytes(mr_text spelling, char *bytes, size_t *count) {
    size_t written = 0;
    while (spelling.length) {
        int32_t code = (unsigned char)spelling.data[0];
        spelling = mr_text_skip(spelling, code < 0x80 ? 1 : mr_utf8_next(spelling, &code));
        int byte = byte_of(code);
        if (byte < 0)
            return false;
        bytes[written++] = (char)byte;
    }
    *count = written;
    return true;
}

static uint64_t hash_of(mr_text bytes) {
    return mr_random_at(mr_hash_bytes(bytes.data, bytes.length), 0);
}

static uint32_t tag_of(uint64_t hash) {
    return (uint32_t)(hash >> 32) & ~ID_MASK;
}

/* The slot that holds `bytes`, or the empty one where they belong. */
static uint32_t *find_slot(const mr_vocabulary *v, mr_text bytes, uint64_t hash) {
    for (uint32_t at = (uint32_t)hash & v->slot_mask;; at = (at + 1) & v->slot_mask) {
        uint32_t slot = v->slots[at];
        if (!slot || ((slot & ~ID_MASK) == tag_of(hash) &&
                      mr_text_equal(mr_vocabulary_text(v, (moraine_token)(slot & ID_MASK) - 1), bytes)))
            return &v->slots[at];
    }
}

void mr_vocabulary_find(const mr_vocabulary *vocabulary, const mr_text *texts, size_t count,
                        moraine_token *ids) {
    uint64_t hashes[MR_FIND_BATCH];
    for (size_t i = 0; i < count; i++) {
        hashes[i] = hash_of(texts[i]);
        __builtin_prefetch(&vocabulary->slots[hashes[i] & vocabulary->slot_mask]);
    }
    for (size_t i = 0; i < count; i++) { /* the first candidate's bytes, with all misses in flight at once */
        const uint32_t slot = vocabulary->slots[hashes[i] & vocabulary->slot_mask];
        __builtin_prefetch(mr_vocabulary_text(vocabulary, (moraine_token)MR_MAX(slot & ID_MASK, 1) - 1).data);
    }
    for (size_t i = 0; i < count; i++)
        ids[i] = (moraine_token)(*find_slot(vocabulary, texts[i], hashes[i]) & ID_MASK) - 1;
}

/* Of equal tokens the first counts. */
static void index_ordinary(mr_vocabulary *v, const mr_gguf_integers *types) {
    for (uint32_t first = 0; first < v->size; first += MR_FIND_BATCH) {
        uint32_t count = MR_MIN(v->size - first, MR_FIND_BATCH);
        uint64_t hashes[MR_FIND_BATCH];
        for (uint32_t i = 0; i < count; i++) {
            hashes[i] = hash_of(mr_vocabulary_text(v, (moraine_token)(first + i)));
            __builtin_prefetch(&v->slots[hashes[i] & v->slot_mask]);
        }
        for (uint32_t i = 0; i < count; i++) {
            uint32_t *slot = find_slot(v, mr_vocabulary_text(v, (moraine_token)(first + i)), hashes[i]);
            if (!*slot && mr_gguf_integer_at(types, first + i) == ORDINARY)
                *slot = tag_of(hashes[i]) | (first + i + 1);
        }
    }
}

const mr_added_token *mr_vocabulary_match_added(const mr_vocabulary *vocabulary, mr_text text) {
    if (text.length == 0)
        return NULL;
    const uint32_t *start = &vocabulary->added_start[(unsigned char)text.data[0]];
    for (uint32_t i = start[0]; i < start[1]; i++)
        if (mr_text_starts(text, vocabulary->added[i].spelling))
            return &vocabulary->added[i];
    return NULL;
}

static int compare_added(const void *left, const void *right) {
    const mr_added_token *a = left, *b = right;
    if (a->spelling.data[0] != b->spelling.data[0])
        return (unsigned char)a->spelling.data[0] - (unsigned char)b->spelling.data[0];
    if (a->spelling.length != b->spelling.length)
        return a->spelling.length > b->spelling.length ? -1 : 1;
    return a->id - b->id;
}

static moraine_status read_tokens(mr_vocabulary *v, const char *path, mr_gguf_texts texts,
                                  const mr_gguf_integers *types, moraine_error *error) {
    uint32_t added = 0;
    for (uint32_t id = 0; id < v->size; id++) {
        mr_text spelling = mr_gguf_next_text(&texts);
        int64_t type = mr_gguf_integer_at(types, id);
        char *bytes = v->bytes + v->offsets[id];
        size_t length = 0;
        if (type != ORDINARY && type != CONTROL && type != USER_DEFINED && type != UNUSED)
            return mr_fail(error, MORAINE_ERROR_UNSUPPORTED, "%s: token %u has the unknown type %lld", path,
                           id, (long long)type);
        if (type != UNUSED && spelling.length == 0)
            return mr_fail(error, MORAINE_ERROR_FORMAT, "%s: token %u is empty", path, id);
        if (type == CONTROL || type == USER_DEFINED) {
            length = spelling.length;
            v->added[added++] =
                (mr_added_token){{memcpy(bytes, spelling.data, length), length}, (moraine_token)id};
            v->added_start[(unsigned char)bytes[0] + 1]++;
        } else if (type == ORDINARY && !mr_decode_gpt2_bytes(spelling, bytes, &length)) {
            return mr_fail(error, MORAINE_ERROR_FORMAT, "%s: token %u is not in the byte-level alphabet",
                           path, id);
        }
        v->offsets[id + 1] = v->offsets[id] + (uint32_t)length + 1;
    }
    index_ordinary(v, types);
    qsort(v->added, added, sizeof *v->added, compare_added);
    for (size_t byte = 0; byte < 256; byte++) {
        v->added_start[byte + 1] += v->added_start[byte];
        mr_vocabulary_find(v, &(mr_text){&(char){(char)byte}, 1}, 1, &v->byte_tokens[byte]);
        if (v->byte_tokens[byte] < 0)
            return mr_fail(error, MORAINE_ERROR_FORMAT, "%s: the vocabulary has no token for byte %zu", path,
                           byte);
    }
    return MORAINE_OK;
}

moraine_status mr_vocabulary_read(mr_vocabulary *v, const mr_gguf *gguf, moraine_error *error) {
    const char *path = mr_gguf_path(gguf);
    mr_gguf_texts texts;
    mr_gguf_integers types;
    MR_TRY(mr_gguf_get_texts(gguf, "tokenizer.ggml.tokens", &texts, error));
    MR_TRY(mr_gguf_get_integers(gguf, "tokenizer.ggml.token_type", &types, error));
    if (types.count != texts.count)
        return mr_fail(error, MORAINE_ERROR_FORMAT,
                       "%s: tokenizer.ggml.token_type has %u entries for %u tokens", path, types.count,
                       texts.count);
    if (texts.count < 256 || texts.count > ID_MASK || texts.text_bytes > MAX_TEXT_BYTES)
        return mr_fail(
            error, MORAINE_ERROR_FORMAT,
            "%s: tokenizer.ggml.tokens has %u tokens of %zu bytes in all, which is no byte-level vocabulary",
            path, texts.count, texts.text_bytes);
    v->size = texts.count;
    v->slot_mask = mr_table_mask(v->size);
    v->bytes = calloc(texts.text_bytes + v->size, 1);
    v->offsets = calloc((size_t)v->size + 1, sizeof *v->offsets);
    v->slots = calloc((size_t)v->slot_mask + 1, sizeof *v->slots);
    v->added = calloc(v->size, sizeof *v->added); /* only the pages in use become resident */
    if (!v->bytes || !v->offsets || !v->slots || !v->added)
        return mr_fail_memory(error, "the vocabulary");
    return read_tokens(v, path, texts, &types, error);
}

void mr_vocabulary_free(mr_vocabulary *vocabulary) {
    free(vocabulary->bytes);
    free(vocabulary->offsets);
    free(vocabulary->slots);
    free(vocabulary->added);
}
