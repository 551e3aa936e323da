/* Parses one file's header, trusting none of its numbers. */
#include "format/gguf_shard.h"

#include "base/numbers.h"
#include "base/path.h"
#include "format/foreign_types.h"
#include "format/quant.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MAX_HEADER (256 * MR_MIB)
#define MAX_TENSOR_VALUES ((uint64_t)1 << 48)
#define OTHER_TYPES ": use a release in llama.cpp's Q2 to Q8, IQ, MXFP4, NVFP4, F16 or BF16 types"
#define FOREIGN_Q2_0 "Other programs give its type's id, 42, to formats of their own: use another release"

enum { DEFAULT_ALIGNMENT = 32, MAX_ALIGNMENT = 1 << 30, MAX_KEY_NAME = 512 };

const uint8_t mr_gguf_type_bytes[MR_GGUF_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 0, 8, 8, 8};

typedef struct cursor {
    const mr_file *file;
    uint64_t at;
    mr_text entry; /* the last key or tensor, for messages */
    moraine_error *error;
} cursor;

/* A tensor's place, before it is known to lie inside the file. */
typedef struct placement {
    mr_tensor *tensor;
    uint64_t offset;
} placement;

/* Steps over `count` items of `size` bytes. */
static moraine_status skip(cursor *in, uint64_t count, uint64_t size) {
    uint64_t bytes;
    if (!__builtin_mul_overflow(count, size, &bytes) &&
        bytes <= MR_MIN(in->file->size, MAX_HEADER) - in->at) {
        in->at += bytes;
        return MORAINE_OK;
    }
    return mr_fail(in->error, MORAINE_ERROR_FORMAT,
                   "%s: the header is cut short at or after %.*s: it needs %" PRIu64 " x %" PRIu64
                   " bytes at offset %" PRIu64 ", and the file has %" PRIu64 ". " MR_GGUF_DAMAGED,
                   in->file->path, (int)in->entry.length, in->entry.data, count, size, in->at,
                   in->file->size);
}

static moraine_status read_number(cursor *in, size_t size, uint64_t *value) {
    MR_TRY(skip(in, 1, size));
    *value = 0;
    memcpy(value, in->file->data + in->at - size, size);
    return MORAINE_OK;
}

static moraine_status read_text(cursor *in, mr_text *text) {
    uint64_t length;
    MR_TRY(read_number(in, 8, &length));
    *text = (mr_text){(const char *)in->file->data + in->at, length};
    return skip(in, length, 1);
}

/* Names go into messages, so they must be short and printable. */
static moraine_status read_name(cursor *in, size_t longest) {
    mr_text name;
    MR_TRY(read_text(in, &name));
    bool sound = name.length > 0 && name.length <= longest;
    for (size_t i = 0; sound && i < name.length; i++)
        sound = (uint8_t)name.data[i] >= ' ';
    if (!sound)
        return mr_fail(in->error, MORAINE_ERROR_FORMAT,
                       "%s: the %zu bytes after %.*s are not a name. " MR_GGUF_DAMAGED, in->file->path,
                       name.length, (int)in->entry.length, in->entry.data);
    in->entry = name;
    return MORAINE_OK;
}

static moraine_status read_key(cursor *in, mr_gguf_key *key) {
    uint64_t type, count = 1;
    MR_TRY(read_name(in, MAX_KEY_NAME));
    MR_TRY(read_number(in, 4, &type));
    bool array = type == MR_GGUF_ARRAY;
    if (array) {
        MR_TRY(read_number(in, 4, &type));
        MR_TRY(read_number(in, 8, &count));
    }
    if (type == MR_GGUF_ARRAY)
        return mr_fail(in->error, MORAINE_ERROR_UNSUPPORTED,
                       "%s: key %.*s is a list of lists, which Moraine does not read. " MR_GGUF_USE_ANOTHER,
                       in->file->path, (int)in->entry.length, in->entry.data);
    if (type >= MR_GGUF_TYPES)
        return mr_fail(in->error, MORAINE_ERROR_FORMAT,
                       "%s: key %.*s has values of the unknown type %" PRIu64 ". " MR_GGUF_DAMAGED,
                       in->file->path, (int)in->entry.length, in->entry.data, type);
    uint64_t start = in->at;
    MR_TRY(skip(in, count, mr_gguf_type_bytes[type]));
    if (type == MR_GGUF_STRING) {
        in->at = start; /* that only showed that their lengths fit */
        mr_text text;
        for (uint64_t i = 0; i < count; i++)
            MR_TRY(read_text(in, &text));
    }
    *key = (mr_gguf_key){.name = in->entry,
                         .type = (mr_gguf_type)type,
                         .array = array,
                         .count = (uint32_t)count,
                         .data = in->file->data + start,
                         .end = in->file->data + in->at};
    return MORAINE_OK;
}

static int compare_keys(const void *left, const void *right) {
    const mr_text *a = &((const mr_gguf_key *)left)->name, *b = &((const mr_gguf_key *)right)->name;
    if (a->length != b->length)
        return a->length < b->length ? -1 : 1;
    return memcmp(a->data, b->data, a->length);
}

const mr_gguf_key *mr_gguf_shard_key(const mr_gguf_shard *shard, const char *name) {
    mr_gguf_key wanted = {.name = {name, strlen(name)}};
    return bsearch(&wanted, shard->keys, shard->key_count, sizeof wanted, compare_keys);
}

static moraine_status read_keys(cursor *in, mr_gguf_shard *shard, uint32_t count) {
    mr_gguf_key *keys = shard->keys = calloc(count + 1, sizeof *keys);
    if (!keys)
        return mr_fail_memory(in->error, "a GGUF header");
    for (uint32_t i = 0; i < count; i++)
        MR_TRY(read_key(in, &keys[i]));
    shard->key_count = count;
    qsort(keys, count, sizeof *keys, compare_keys);
    for (uint32_t i = 1; i < count; i++)
        if (compare_keys(&keys[i - 1], &keys[i]) == 0)
            return mr_fail(in->error, MORAINE_ERROR_FORMAT, "%s: key %.*s occurs twice. " MR_GGUF_DAMAGED,
                           in->file->path, (int)keys[i].name.length, keys[i].name.data);
    return MORAINE_OK;
}

static moraine_status read_tensor(cursor *in, mr_tensor *tensor, uint64_t *offset) {
    const char *path = in->file->path;
    MR_TRY(read_name(in, MR_TENSOR_NAME - 1));
    *tensor = (mr_tensor){.dims = {1, 1, 1, 1}, .file = in->file};
    memcpy(tensor->name, in->entry.data, in->entry.length);

    uint64_t rank, type, values = 1;
    MR_TRY(read_number(in, 4, &rank));
    if (rank > MR_TENSOR_RANK)
        return mr_fail(in->error, MORAINE_ERROR_FORMAT,
                       "%s: tensor %s has %" PRIu64 " dimensions, and at most %d exist. " MR_GGUF_DAMAGED,
                       path, tensor->name, rank, MR_TENSOR_RANK);
    for (uint64_t i = 0; i < rank; i++) {
        MR_TRY(read_number(in, 8, &tensor->dims[i]));
        if (tensor->dims[i] == 0 || tensor->dims[i] > MAX_TENSOR_VALUES / values)
            return mr_fail(in->error, MORAINE_ERROR_FORMAT,
                           "%s: tensor %s has the impossible dimension %" PRIu64 ". " MR_GGUF_DAMAGED, path,
                           tensor->name, tensor->dims[i]);
        values *= tensor->dims[i];
    }

    MR_TRY(read_number(in, 4, &type));
    const mr_type_info *info = mr_type_describe((uint32_t)type);
    if (!info && strcmp(tensor->name, "d2t") == 0) /* a list of token ids, in an integer type */
        return mr_fail(
            in->error, MORAINE_ERROR_UNSUPPORTED,
            "%s is an MTP layer with a cut-down head (tensor d2t): use one with the whole head, or "
            "with none",
            path);
    const char *owner, *foreign = info ? NULL : mr_foreign_type_name((uint32_t)type, &owner);
    if (foreign)
        return mr_fail(in->error, MORAINE_ERROR_UNSUPPORTED,
                       "%s: tensor %s is in %s's type %s (%" PRIu64
                       "), which Moraine does not run" OTHER_TYPES,
                       path, tensor->name, owner, foreign, type);
    if (!info)
        return mr_fail(in->error, MORAINE_ERROR_UNSUPPORTED,
                       "%s: tensor %s has the unknown type %" PRIu64
                       ", perhaps of a fork of llama.cpp" OTHER_TYPES,
                       path, tensor->name, type);
    if (tensor->dims[0] % info->block_values != 0)
        return mr_fail(in->error, MORAINE_ERROR_FORMAT,
                       "%s: tensor %s has rows of %" PRIu64 " values, but %s comes in blocks of %u. %s", path,
                       tensor->name, tensor->dims[0], info->name, info->block_values,
                       type == MR_Q2_0 ? FOREIGN_Q2_0 : MR_GGUF_USE_ANOTHER);
    tensor->type = (mr_type)type;
    tensor->bytes = mr_type_bytes(tensor->type, values);
    return read_number(in, 8, offset);
}

static int compare_offsets(const void *left, const void *right) {
    uint64_t a = ((const placement *)left)->offset, b = ((const placement *)right)->offset;
    return (a > b) - (a < b);
}

static moraine_status refuse_extent(const mr_tensor *tensor, uint64_t extent, moraine_error *error) {
    return mr_fail(error, MORAINE_ERROR_FORMAT,
                   "%s: tensor %s should take %" PRIu64 " bytes as %s, but the file gives it %" PRIu64 ". %s",
                   tensor->file->path, tensor->name, tensor->bytes, mr_type_describe(tensor->type)->name,
                   extent, tensor->type == MR_Q2_0 ? FOREIGN_Q2_0 : MR_GGUF_USE_ANOTHER);
}

/* Fails if another GGUF file starts where this one's contents end, with or without padding. */
static moraine_status check_not_joined(const cursor *in, uint64_t end, uint64_t alignment) {
    const mr_file *file = in->file;
    const uint64_t starts[] = {end, mr_round_up(end, alignment)};
    for (size_t i = 0; i < MR_COUNT(starts); i++)
        if (starts[i] + 4 <= file->size && memcmp(file->data + starts[i], "GGUF", 4) == 0)
            return mr_fail(
                in->error, MORAINE_ERROR_FORMAT,
                "%s is several GGUF files that were joined with cat, the second from byte %" PRIu64
                " on: give the first of the separate shards, or join them with llama-gguf-split --merge",
                file->path, starts[i]);
    return MORAINE_OK;
}

/* Tensors must follow one another without gap or overlap. That is the only evidence that a type's id meant
 * to the writer what it means here. */
static moraine_status place_tensors(const cursor *in, placement *places, size_t count, uint64_t alignment) {
    const mr_file *file = in->file;
    qsort(places, count, sizeof *places, compare_offsets);
    if (places[0].offset != 0)
        return mr_fail(in->error, MORAINE_ERROR_FORMAT,
                       "%s: the first tensor, %s, is at offset %" PRIu64 " and not 0. " MR_GGUF_USE_ANOTHER,
                       file->path, places[0].tensor->name, places[0].offset);
    for (size_t i = 0; i + 1 < count; i++) {
        uint64_t extent = places[i + 1].offset - places[i].offset;
        if (extent != mr_round_up(places[i].tensor->bytes, alignment))
            return refuse_extent(places[i].tensor, extent, in->error);
    }

    uint64_t start = mr_round_up(in->at, alignment), end = 0;
    for (size_t i = 0; i < count; i++) {
        mr_tensor *tensor = places[i].tensor;
        end = start + places[i].offset + tensor->bytes;
        if (end > file->size)
            return mr_fail(in->error, MORAINE_ERROR_FORMAT,
                           "%s is truncated: it has %" PRIu64 " bytes, but tensor %s ends at %" PRIu64
                           ". " MR_GGUF_DAMAGED,
                           file->path, file->size, tensor->name, end);
        tensor->data = file->data + start + places[i].offset;
    }
    MR_TRY(check_not_joined(in, end, alignment));
    /* Other bytes after the last tensor are harmless, unless they show that its id means something else. */
    const mr_tensor *last = places[count - 1].tensor;
    if (last->type == MR_Q2_0 && file->size > mr_round_up(end, alignment))
        return refuse_extent(last, file->size - end + last->bytes, in->error);
    return MORAINE_OK;
}

static moraine_status read_tensors(cursor *in, mr_tensor_list *list, size_t count, uint64_t alignment) {
    mr_tensor *items = realloc(list->items, (list->count + count) * sizeof *items);
    if (items)
        list->items = items;
    placement *places = calloc(count, sizeof *places);
    moraine_status status = items && places ? MORAINE_OK : mr_fail_memory(in->error, "a GGUF header");
    for (size_t i = 0; status == MORAINE_OK && i < count; i++) {
        places[i].tensor = &items[list->count + i];
        status = read_tensor(in, places[i].tensor, &places[i].offset);
    }
    if (status == MORAINE_OK)
        status = place_tensors(in, places, count, alignment);
    if (status == MORAINE_OK)
        list->count += count;
    free(places);
    return status;
}

static moraine_status read_signature(cursor *in) {
    const mr_file *file = in->file;
    if (file->size < 4 || memcmp(file->data, "GGUF", 4) != 0)
        return mr_fail(in->error, MORAINE_ERROR_FORMAT,
                       "%s is not a GGUF file: its %" PRIu64 " bytes do not start with \"GGUF\". %s",
                       file->path, file->size,
                       strstr(mr_path_name(file->path), ".gguf") ? MR_GGUF_DAMAGED
                                                                 : "Give the model's .gguf file");
    in->at = 4;
    uint64_t version;
    MR_TRY(read_number(in, 4, &version));
    if (version == (uint64_t)3 << 24)
        return mr_fail(in->error, MORAINE_ERROR_UNSUPPORTED,
                       "%s is a big-endian GGUF file: use the little-endian release", file->path);
    if (version != 2 && version != 3) /* which differ only in allowing big-endian files */
        return mr_fail(in->error, MORAINE_ERROR_UNSUPPORTED,
                       "%s has GGUF version %" PRIu64 ", and Moraine reads 2 and 3: use another release",
                       file->path, version);
    return MORAINE_OK;
}

moraine_status mr_gguf_shard_parse(mr_gguf_shard *shard, mr_tensor_list *tensors, moraine_error *error) {
    static const char first_entry[] = "its start";
    cursor in = {.file = &shard->file, .entry = {first_entry, sizeof first_entry - 1}, .error = error};
    uint64_t tensor_count, key_count;
    MR_TRY(read_signature(&in));
    MR_TRY(read_number(&in, 8, &tensor_count));
    MR_TRY(read_number(&in, 8, &key_count));
    if (key_count > MR_GGUF_MAX_KEYS || tensor_count > MR_GGUF_MAX_TENSORS - tensors->count)
        return mr_fail(error, MORAINE_ERROR_FORMAT,
                       "%s: the header claims %" PRIu64 " keys and %" PRIu64
                       " tensors, but no model has more than %d and %d. " MR_GGUF_DAMAGED,
                       shard->file.path, key_count, tensor_count, MR_GGUF_MAX_KEYS, MR_GGUF_MAX_TENSORS);
    MR_TRY(read_keys(&in, shard, (uint32_t)key_count));
    if (tensor_count == 0) /* such a file may end before its data would start */
        return check_not_joined(&in, in.at, DEFAULT_ALIGNMENT);

    int64_t alignment = DEFAULT_ALIGNMENT;
    MR_TRY(mr_gguf_shard_option(shard, "general.alignment", 1, MAX_ALIGNMENT, &alignment, error));
    if (alignment % 8 != 0)
        return mr_fail(error, MORAINE_ERROR_FORMAT,
                       "%s: general.alignment is %" PRId64 ", not a multiple of 8. " MR_GGUF_USE_ANOTHER,
                       shard->file.path, alignment);
    return read_tensors(&in, tensors, tensor_count, (uint64_t)alignment);
}

void mr_gguf_shard_close(mr_gguf_shard *shard) {
    mr_file_close(&shard->file);
    free(shard->keys);
}
