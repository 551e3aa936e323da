#include "format/gguf_files.h"

#include "format/gguf_shard.h"

const mr_file *mr_gguf_file(const mr_gguf *gguf, size_t index) {
    return gguf && index < gguf->shard_count ? &gguf->shards[index].file : NULL;
}
