/* The files behind a GGUF set. */
#ifndef MR_FORMAT_GGUF_FILES_H
#define MR_FORMAT_GGUF_FILES_H

#include "format/gguf.h"

/* Shard `index`, or NULL past the last one and if `gguf` is NULL. */
const mr_file *mr_gguf_file(const mr_gguf *gguf, size_t index);

#endif
