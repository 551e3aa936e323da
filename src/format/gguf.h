/* GGUF files, read in place: one file or a split set, its keys and its tensors. Everything is checked when
 * it opens, and all pointers stay valid until it closes. */
#ifndef MR_FORMAT_GGUF_H
#define MR_FORMAT_GGUF_H

#include "base/os.h"
#include "base/text.h"
#include "format/types.h"

typedef struct mr_gguf mr_gguf;

/* The remedy for a file that is whole but that Moraine cannot run. A new download would be the same file. */
#define MR_GGUF_USE_ANOTHER "Use another release, or convert the model again with llama.cpp's converter"

/* `path` is a file, any shard of a split set, or a folder that holds one model. */
moraine_status mr_gguf_open(const char *path, mr_gguf **gguf, moraine_error *error);

typedef struct mr_gguf_image {
    const char *name;
    const uint8_t *data;
    uint64_t size;
} mr_gguf_image;

/* Opens shards that lie in memory, in order. Their bytes must outlive the result. */
moraine_status mr_gguf_open_memory(const mr_gguf_image *images, uint32_t count, mr_gguf **gguf,
                                   moraine_error *error);
void mr_gguf_close(mr_gguf *gguf);

/* ---- The files that are published together ---- */

/* OTHER is an importance matrix, an adapter, a control vector, or no GGUF file at all. */
typedef enum mr_gguf_role { MR_ROLE_MODEL, MR_ROLE_MTP, MR_ROLE_VISION, MR_ROLE_OTHER } mr_gguf_role;

mr_gguf_role mr_gguf_role_in_header(const mr_gguf *gguf);
/* For a file that was found in a folder. Its header decides, or its name if that cannot be read. */
mr_gguf_role mr_gguf_role_of(const char *path);
/* Whether a file is named as publishers name MTP layers. A whole model with this name stands for its MTP
 * layer. */
bool mr_gguf_is_mtp_name(const char *name);
/* The same for vision encoders. */
bool mr_gguf_is_vision_name(const char *name);
/* Whether a file is named as a shard of a set, and not its first. */
bool mr_gguf_is_later_shard(const char *name);

/* ---- The set as a whole ---- */

/* Of the first shard, which holds the keys: for messages. */
const char *mr_gguf_path(const mr_gguf *gguf);
/* Shard `index`, or NULL past the last one and if `gguf` is NULL. */
const mr_file *mr_gguf_file(const mr_gguf *gguf, size_t index);
/* Of all shards. */
uint64_t mr_gguf_bytes(const mr_gguf *gguf);
/* A hash of the tensor table and of samples of the data. Names of files and shard boundaries do not count. */
moraine_status mr_gguf_fingerprint(const mr_gguf *gguf, uint64_t *fingerprint, moraine_error *error);
/* A hash of when the files were last written, as of their opening; 0 for shards in memory. It shows the edits
 * that a fingerprint's samples miss, but may differ between copies. */
uint64_t mr_gguf_mtime_hash(const mr_gguf *gguf);

/* ---- Keys ----
 * A look-up fails, naming the file and the key, if the key is missing or holds another kind of value. Test
 * optional keys with mr_gguf_has first. Texts are not terminated, and not known to be UTF-8. */

/* Integers or booleans of any width. */
typedef struct mr_gguf_integers {
    const uint8_t *data;
    uint32_t count, type;
} mr_gguf_integers;

/* Strings, to be read in order. A copy starts again from where it was made. */
typedef struct mr_gguf_texts {
    const uint8_t *next;
    uint32_t count;
    size_t text_bytes; /* the lengths of all `count`, added up */
} mr_gguf_texts;

bool mr_gguf_has(const mr_gguf *gguf, const char *key);
/* Takes any integer type or a boolean, and fails outside `min` to `max`. */
moraine_status mr_gguf_get_integer(const mr_gguf *gguf, const char *key, int64_t min, int64_t max,
                                   int64_t *value, moraine_error *error);
/* Takes f32 or f64, and fails unless the value is finite. */
moraine_status mr_gguf_get_float(const mr_gguf *gguf, const char *key, float *value, moraine_error *error);
/* The same for a list of exactly `count`. */
moraine_status mr_gguf_get_floats(const mr_gguf *gguf, const char *key, uint32_t count, float *values,
                                  moraine_error *error);
moraine_status mr_gguf_get_text(const mr_gguf *gguf, const char *key, mr_text *value, moraine_error *error);
/* A scalar counts as a list of one. */
moraine_status mr_gguf_get_integers(const mr_gguf *gguf, const char *key, mr_gguf_integers *list,
                                    moraine_error *error);
moraine_status mr_gguf_get_texts(const mr_gguf *gguf, const char *key, mr_gguf_texts *list,
                                 moraine_error *error);
/* For a key that Moraine supports at one value only. Passes if it is missing, or if it is a number, a
 * boolean or a list of these and each equals `value`. */
moraine_status mr_gguf_expect(const mr_gguf *gguf, const char *key, float value, moraine_error *error);

/* `index` is below the list's count. A u64 above INT64_MAX keeps its bits and so reads as negative. */
int64_t mr_gguf_integer_at(const mr_gguf_integers *list, uint32_t index);
/* Call it at most `count` times. */
mr_text mr_gguf_next_text(mr_gguf_texts *list);

/* ---- Tensors ---- */

enum { MR_TENSOR_RANK = 4, MR_TENSOR_NAME = 128 };

typedef struct mr_tensor {
    char name[MR_TENSOR_NAME];
    mr_type type;
    uint64_t dims[MR_TENSOR_RANK]; /* fastest first, filled up with ones; dims[0] is whole blocks */
    const mr_file *file;
    const uint8_t *data; /* `bytes` bytes inside the mapping of `file` */
    uint64_t bytes;
} mr_tensor;

/* The tensors of all shards, sorted by name. */
const mr_tensor *mr_gguf_tensors(const mr_gguf *gguf, size_t *count);
/* NULL if no shard has it. */
const mr_tensor *mr_gguf_tensor(const mr_gguf *gguf, const char *name);

#endif
