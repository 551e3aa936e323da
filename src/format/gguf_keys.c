/* Typed look-ups of keys. */
#include "format/gguf_shard.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

/* Sets of types. Without ARRAYS, only a scalar will do. */
enum {
    TEXTS = 1 << MR_GGUF_STRING,
    ARRAYS = 1 << MR_GGUF_ARRAY,
    FLOATS = 1 << MR_GGUF_F32 | 1 << MR_GGUF_F64,
    SIGNED = 1 << MR_GGUF_I8 | 1 << MR_GGUF_I16 | 1 << MR_GGUF_I32 | 1 << MR_GGUF_I64,
    INTEGERS = ((1 << MR_GGUF_TYPES) - 1) & ~(TEXTS | ARRAYS | FLOATS),
};

static moraine_status find(const mr_gguf_shard *shard, const char *name, int allowed, const char *wanted,
                           const mr_gguf_key **found, moraine_error *error) {
    static const char *const type_names[MR_GGUF_TYPES] = {
        "u8", "i8", "u16", "i16", "u32", "i32", "f32", "bool", "string", "array", "u64", "i64", "f64"};
    const mr_gguf_key *key = *found = mr_gguf_shard_key(shard, name);
    if (!key)
        return mr_fail(error, MORAINE_ERROR_FORMAT, "%s: key %s is missing. " MR_GGUF_USE_ANOTHER,
                       shard->file.path, name);
    if (!(allowed >> key->type & 1) || (key->array && !(allowed & ARRAYS)))
        return mr_fail(error, MORAINE_ERROR_FORMAT,
                       "%s: key %s should hold %s, but has type %s%s. " MR_GGUF_USE_ANOTHER, shard->file.path,
                       name, wanted, type_names[key->type], key->array ? "[]" : "");
    return MORAINE_OK;
}

static mr_gguf_integers integers_of(const mr_gguf_key *key) {
    return (mr_gguf_integers){.data = key->data, .count = key->count, .type = key->type};
}

static mr_gguf_texts texts_of(const mr_gguf_key *key) {
    size_t lengths = key->count * sizeof(uint64_t);
    return (mr_gguf_texts){key->data, key->count, (size_t)(key->end - key->data) - lengths};
}

static moraine_status get_integer(const mr_gguf_shard *shard, const char *name, int64_t min, int64_t max,
                                  int64_t *value, moraine_error *error) {
    const mr_gguf_key *key;
    MR_TRY(find(shard, name, INTEGERS, "an integer", &key, error));
    mr_gguf_integers list = integers_of(key);
    int64_t found = mr_gguf_integer_at(&list, 0);
    if (found < min || found > max)
        return mr_fail(error, MORAINE_ERROR_FORMAT,
                       "%s: key %s is %" PRId64 ", outside %" PRId64 " to %" PRId64 ". " MR_GGUF_USE_ANOTHER,
                       shard->file.path, name, found, min, max);
    *value = found;
    return MORAINE_OK;
}

moraine_status mr_gguf_shard_option(const mr_gguf_shard *shard, const char *key, int64_t min, int64_t max,
                                    int64_t *value, moraine_error *error) {
    return mr_gguf_shard_key(shard, key) ? get_integer(shard, key, min, max, value, error) : MORAINE_OK;
}

bool mr_gguf_has(const mr_gguf *gguf, const char *key) {
    return mr_gguf_shard_key(gguf->shards, key) != NULL;
}

moraine_status mr_gguf_get_integer(const mr_gguf *gguf, const char *key, int64_t min, int64_t max,
                                   int64_t *value, moraine_error *error) {
    return get_integer(gguf->shards, key, min, max, value, error);
}

static moraine_status read_float(const mr_gguf *gguf, const char *key, const mr_gguf_key *found, size_t index,
                                 float *value, moraine_error *error) {
    const size_t size = mr_gguf_type_bytes[found->type];
    union {
        float f32;
        double f64;
    } stored;
    memcpy(&stored, found->data + index * size, size);
    double number = found->type == MR_GGUF_F32 ? stored.f32 : stored.f64;
    if (isnan(number) || fabs(number) > FLT_MAX)
        return mr_fail(error, MORAINE_ERROR_FORMAT, "%s: key %s is %g. " MR_GGUF_USE_ANOTHER,
                       mr_gguf_path(gguf), key, number);
    *value = (float)number;
    return MORAINE_OK;
}

moraine_status mr_gguf_get_float(const mr_gguf *gguf, const char *key, float *value, moraine_error *error) {
    const mr_gguf_key *found;
    MR_TRY(find(gguf->shards, key, FLOATS, "a real number", &found, error));
    return read_float(gguf, key, found, 0, value, error);
}

moraine_status mr_gguf_get_floats(const mr_gguf *gguf, const char *key, uint32_t count, float *values,
                                  moraine_error *error) {
    const mr_gguf_key *found;
    MR_TRY(find(gguf->shards, key, FLOATS | ARRAYS, "real numbers", &found, error));
    if (found->count != count)
        return mr_fail(error, MORAINE_ERROR_FORMAT, "%s: key %s has %u values, not %u. " MR_GGUF_USE_ANOTHER,
                       mr_gguf_path(gguf), key, found->count, count);
    for (uint32_t i = 0; i < count; i++)
        MR_TRY(read_float(gguf, key, found, i, &values[i], error));
    return MORAINE_OK;
}

moraine_status mr_gguf_get_text(const mr_gguf *gguf, const char *key, mr_text *value, moraine_error *error) {
    const mr_gguf_key *found;
    MR_TRY(find(gguf->shards, key, TEXTS, "a string", &found, error));
    mr_gguf_texts list = texts_of(found);
    *value = mr_gguf_next_text(&list);
    return MORAINE_OK;
}

moraine_status mr_gguf_get_integers(const mr_gguf *gguf, const char *key, mr_gguf_integers *list,
                                    moraine_error *error) {
    const mr_gguf_key *found;
    MR_TRY(find(gguf->shards, key, INTEGERS | ARRAYS, "integers", &found, error));
    *list = integers_of(found);
    return MORAINE_OK;
}

moraine_status mr_gguf_get_texts(const mr_gguf *gguf, const char *key, mr_gguf_texts *list,
                                 moraine_error *error) {
    const mr_gguf_key *found;
    MR_TRY(find(gguf->shards, key, TEXTS | ARRAYS, "strings", &found, error));
    *list = texts_of(found);
    return MORAINE_OK;
}

moraine_status mr_gguf_expect(const mr_gguf *gguf, const char *key, float value, moraine_error *error) {
    if (!mr_gguf_has(gguf, key))
        return MORAINE_OK;
    const mr_gguf_key *found;
    MR_TRY(find(gguf->shards, key, INTEGERS | FLOATS | ARRAYS, "numbers", &found, error));
    const mr_gguf_integers integers = integers_of(found);
    for (uint32_t i = 0; i < found->count; i++) {
        float stored;
        if (FLOATS >> found->type & 1)
            MR_TRY(read_float(gguf, key, found, i, &stored, error));
        else
            stored = (float)mr_gguf_integer_at(&integers, i);
        if (stored != value)
            return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                           "%s: %s %s %g, and Moraine supports only %g: use another release",
                           mr_gguf_path(gguf), key, found->array ? "has" : "is", stored, value);
    }
    return MORAINE_OK;
}

int64_t mr_gguf_integer_at(const mr_gguf_integers *list, uint32_t index) {
    size_t size = mr_gguf_type_bytes[list->type];
    const uint8_t *stored = list->data + index * size;
    bool negative = (SIGNED >> list->type & 1) && stored[size - 1] >= 0x80;
    int64_t value = negative ? -1 : 0;
    memcpy(&value, stored, size);
    return value;
}

mr_text mr_gguf_next_text(mr_gguf_texts *list) {
    uint64_t length;
    memcpy(&length, list->next, sizeof length);
    mr_text text = {(const char *)list->next + sizeof length, length};
    list->next += sizeof length + length;
    return text;
}
