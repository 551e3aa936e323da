/* One GGUF file's header. Private to the gguf*.c files. */
#ifndef MR_FORMAT_GGUF_SHARD_H
#define MR_FORMAT_GGUF_SHARD_H

#include "format/gguf.h"

/* Far above any real file: these bound the memory and the time that a header can claim. */
enum { MR_GGUF_MAX_KEYS = 4096, MR_GGUF_MAX_TENSORS = 65536, MR_GGUF_MAX_SHARDS = 512 };

#define MR_GGUF_DAMAGED "The file is damaged or incomplete: download it again"

typedef enum mr_gguf_type {
    MR_GGUF_U8,
    MR_GGUF_I8,
    MR_GGUF_U16,
    MR_GGUF_I16,
    MR_GGUF_U32,
    MR_GGUF_I32,
    MR_GGUF_F32,
    MR_GGUF_BOOL,
    MR_GGUF_STRING,
    MR_GGUF_ARRAY,
    MR_GGUF_U64,
    MR_GGUF_I64,
    MR_GGUF_F64,
    MR_GGUF_TYPES,
} mr_gguf_type;

/* Bytes in a value; for a string, in its length. */
extern const uint8_t mr_gguf_type_bytes[MR_GGUF_TYPES];

typedef struct mr_gguf_key {
    mr_text name;
    mr_gguf_type type; /* of the elements, if it is an array */
    bool array;
    uint32_t count;
    const uint8_t *data, *end;
} mr_gguf_key;

typedef struct mr_gguf_shard {
    mr_file file;
    mr_gguf_key *keys;
    uint32_t key_count;
} mr_gguf_shard;

typedef struct mr_tensor_list {
    mr_tensor *items;
    size_t count;
} mr_tensor_list;

struct mr_gguf {
    mr_gguf_shard *shards;
    uint32_t shard_count;
    mr_tensor_list tensors;
    uint64_t mtime_hash;
};

/* Reads the header of `shard->file` and appends its tensors. Close the shard after a failure too. */
moraine_status mr_gguf_shard_parse(mr_gguf_shard *shard, mr_tensor_list *tensors, moraine_error *error);
void mr_gguf_shard_close(mr_gguf_shard *shard);
/* NULL if the shard lacks the key. */
const mr_gguf_key *mr_gguf_shard_key(const mr_gguf_shard *shard, const char *name);
/* As mr_gguf_get_integer, but a missing key leaves `value` as it is. */
moraine_status mr_gguf_shard_option(const mr_gguf_shard *shard, const char *key, int64_t min, int64_t max,
                                    int64_t *value, moraine_error *error);

#endif
