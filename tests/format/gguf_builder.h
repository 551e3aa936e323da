/* Writes small GGUF files field by field, sound or not. */
#ifndef MR_TESTS_GGUF_BUILDER_H
#define MR_TESTS_GGUF_BUILDER_H

#include "base/numbers.h"
#include "format/gguf_shard.h"

#include <string.h>

typedef struct builder {
    uint8_t bytes[4096];
    size_t size;
} builder;

enum { VERSION_AT = 4, TENSOR_COUNT_AT = 8, KEY_COUNT_AT = 16 };

static inline void put(builder *b, uint64_t value, size_t size) {
    memcpy(b->bytes + b->size, &value, size);
    b->size += size;
}

static inline void put_text(builder *b, const char *text) {
    put(b, strlen(text), 8);
    while (*text)
        put(b, (uint8_t)*text++, 1);
}

static inline builder start_file(void) {
    return (builder){.bytes = {'G', 'G', 'U', 'F', 3}, .size = 24};
}

/* Its value must follow. */
static inline void put_key(builder *b, const char *name, uint32_t type) {
    b->bytes[KEY_COUNT_AT]++;
    put_text(b, name);
    put(b, type, 4);
}

static inline void put_scalar(builder *b, const char *name, mr_gguf_type type, uint64_t bits) {
    put_key(b, name, type);
    put(b, bits, mr_gguf_type_bytes[type]);
}

/* Its elements must follow. */
static inline void put_array(builder *b, const char *name, uint32_t type, uint64_t count) {
    put_key(b, name, MR_GGUF_ARRAY);
    put(b, type, 4);
    put(b, count, 8);
}

static inline void put_tensor(builder *b, const char *name, uint64_t cols, uint64_t rows, uint32_t type,
                              uint64_t offset) {
    b->bytes[TENSOR_COUNT_AT]++;
    put_text(b, name);
    put(b, 2, 4);
    put(b, cols, 8);
    put(b, rows, 8);
    put(b, type, 4);
    put(b, offset, 8);
}

/* Pads to the default alignment, then adds `size` bytes of `fill`. */
static inline void put_data(builder *b, size_t size, uint8_t fill) {
    b->size = mr_round_up(b->size, 32);
    memset(b->bytes + b->size, fill, size);
    b->size += size;
}

#endif
