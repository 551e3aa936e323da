/* Writes pico's shards again with BF16 tensors, in a temporary folder, and opens them. */
#include "support/pico_bf16.h"

#include "base/numbers.h"
#include "format/gguf.h"
#include "format/quant.h"
#include "support/testing.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { SHARDS = 2, ALIGNMENT = 32 };

/* To nearest even, as torch rounds. */
static uint16_t to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

/* A row of GGUF's tensor table is: u64 length, name, u32 rank, u64 dims[rank], u32 type, u64 offset. */
static void patch_row(uint8_t *header, size_t size, const char *name, uint32_t type, uint64_t offset) {
    uint8_t start[sizeof(uint64_t) + MR_TENSOR_NAME];
    const uint64_t length = strlen(name);
    memcpy(start, &length, sizeof length);
    memcpy(start + sizeof length, name, length + 1);
    uint8_t *at = memmem(header, size, start, sizeof length + length);
    if (!at)
        fail_with("the header has no row for %s", name);
    at += sizeof length + length;
    uint32_t rank;
    memcpy(&rank, at, sizeof rank);
    at += sizeof rank + rank * sizeof(uint64_t);
    memcpy(at, &type, sizeof type);
    memcpy(at + sizeof type, &offset, sizeof offset);
}

/* Writes the tensor as `type`, which is its own or BF16. Returns the bytes written, with the padding. */
static size_t write_tensor(FILE *out, const mr_tensor *tensor, mr_type type) {
    const size_t count = tensor->dims[0] * tensor->dims[1] * tensor->dims[2] * tensor->dims[3];
    const size_t bytes = mr_round_up(mr_type_bytes(type, count), ALIGNMENT);
    uint16_t *data = allocate(bytes, 1);
    if (type == tensor->type) {
        memcpy(data, tensor->data, tensor->bytes);
    } else {
        float *values = allocate(count, sizeof *values);
        mr_dequantize(tensor->type, tensor->data, count, values);
        for (size_t i = 0; i < count; i++)
            data[i] = to_bf16(values[i]);
        free(values);
    }
    assert_int_equal(fwrite(data, 1, bytes, out), bytes);
    free(data);
    return bytes;
}

static void write_shard(const mr_gguf *gguf, const mr_file *shard, const char *path) {
    size_t count, header_bytes = shard->size;
    const mr_tensor *tensors = mr_gguf_tensors(gguf, &count);
    for (const mr_tensor *tensor = tensors; tensor < tensors + count; tensor++)
        if (tensor->file == shard)
            header_bytes = MR_MIN(header_bytes, (size_t)(tensor->data - shard->data));
    uint8_t *header = memcpy(allocate(header_bytes, 1), shard->data, header_bytes);

    FILE *out = fopen(path, "wb");
    if (!out || fseek(out, (long)header_bytes, SEEK_SET) != 0)
        fail_with("cannot write %s", path);
    uint64_t offset = 0;
    for (const mr_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        if (tensor->file != shard)
            continue;
        const mr_type type = tensor->type == MR_F32 ? MR_F32 : MR_BF16;
        patch_row(header, header_bytes, tensor->name, type, offset);
        offset += write_tensor(out, tensor, type);
    }
    if (fseek(out, 0, SEEK_SET) != 0 || fwrite(header, header_bytes, 1, out) != 1 || fclose(out) != 0)
        fail_with("cannot write %s", path);
    free(header);
}

mr_model *pico_bf16_open(void) {
    static const char *const tensor_in_shard[SHARDS] = {"token_embd.weight", "per_layer_token_embd.weight"};
    const char *parent = getenv("TMPDIR");
    char folder[PATH_MAX / 2], paths[SHARDS][PATH_MAX];
    snprintf(folder, sizeof folder, "%s/moraine-bf16-XXXXXX", parent && parent[0] ? parent : "/tmp");
    if (!mkdtemp(folder))
        fail_with("cannot create %s", folder);

    mr_gguf *gguf = NULL;
    assert_ok(mr_gguf_open(MR_SOURCE_DIR "/models/pico", &gguf, &error));
    for (int i = 0; i < SHARDS; i++) {
        snprintf(paths[i], sizeof paths[i], "%s/pico-BF16-%05d-of-%05d.gguf", folder, i + 1, SHARDS);
        write_shard(gguf, mr_gguf_tensor(gguf, tensor_in_shard[i])->file, paths[i]);
    }
    mr_gguf_close(gguf);

    mr_model *model = NULL;
    assert_ok(mr_model_open(paths[0], &model, &error));
    for (int i = 0; i < SHARDS; i++)
        unlink(paths[i]); /* the model keeps them open */
    rmdir(folder);
    return model;
}
