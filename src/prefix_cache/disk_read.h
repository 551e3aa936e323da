/* The files of the prefix cache on disk, and one thread's index of them. An entry lists a token prefix and
 * its blobs: the checkpoint and the KV pages. docs/prefix-cache.md has the format.
 *
 * The store is content-addressed. Every file is named by the digest of its bytes, so it never changes, the
 * name is its checksum, and a page that several entries share is stored once. Readers take no lock. A writer
 * holds one, adds an entry's blobs before the entry, and removes them after it. */
#ifndef MR_PREFIX_CACHE_DISK_READ_H
#define MR_PREFIX_CACHE_DISK_READ_H

#include "base/path.h"
#include "prefix_cache/snapshots.h"

#define MR_DISK_CACHE_ENTRIES "entries"
#define MR_DISK_CACHE_BLOBS "blobs"
#define MR_DISK_CACHE_HASHES "hashes"
#define MR_DISK_CACHE_MAGIC "MRCONVRS"
enum { MR_DISK_CACHE_VERSION = 1 };

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "entries are written as they lie in memory");

/* Names a set of weights: see identity.h. */
typedef struct mr_weights_id {
    mr_digest text;     /* for conversations without pictures, which the encoder does not shape */
    mr_digest pictures; /* for the others */
} mr_weights_id;

/* Whose states an entry can restore. */
typedef struct mr_identity {
    mr_digest weights;
    uint64_t layout, checkpoint_bytes, page_bytes;
} mr_identity;

/* An entry's file. Its tokens follow the digests. */
typedef struct mr_entry_file {
    char magic[8];
    uint64_t version;
    mr_identity identity;
    uint32_t count, purpose;
    mr_digest blobs[]; /* the checkpoint, then each page */
} mr_entry_file;

typedef struct mr_disk_entry {
    struct mr_disk_entry *next;
    mr_digest name;
    mr_entry_file *file; /* NULL once it is known to be damaged or removed */
    bool listed, has_pictures;
    double changed;
} mr_disk_entry;

typedef struct mr_entry_names {
    mr_digest *names;
    size_t count;
} mr_entry_names;

typedef struct mr_disk_index {
    const char *folder;
    mr_saved_format form;
    mr_boundary_tokens boundaries;
    mr_salt salt; /* of the entries that it owns for now */
    mr_weights_id weights;
    /* Entries of the same weights under other ids, which the next write relabels: the id by version, used
     * until the files are hashed, and the entries that the engine's migration.h has verified. */
    mr_weights_id provisional;
    mr_entry_names migrated;
    const moraine_options *callbacks; /* for notices of damage, or NULL */
    mr_disk_entry *entries;           /* of all models */
} mr_disk_index;

typedef struct mr_disk_path {
    char text[MR_PATH_MAX];
} mr_disk_path;

static inline uint32_t mr_entry_blobs(uint32_t count) {
    return 1 + mr_pages_of(count);
}

static inline uint64_t mr_entry_bytes(uint32_t count) {
    return sizeof(mr_entry_file) + mr_entry_blobs(count) * sizeof(mr_digest) + count * sizeof(moraine_token);
}

static inline const moraine_token *mr_entry_tokens(const mr_entry_file *file) {
    return (const moraine_token *)(file->blobs + mr_entry_blobs(file->count));
}

static inline uint64_t mr_blob_bytes(const mr_entry_file *file, uint32_t blob) {
    return blob ? file->identity.page_bytes : file->identity.checkpoint_bytes;
}

/* Checkpoints for edits are not written, so in a file that purpose marks an unaligned one. */
static inline bool mr_entry_is_unaligned(const mr_entry_file *file) {
    return file->purpose == MR_FOR_EDITS;
}

/* A salt seeds the names of blobs, or the folder's size would tell that another salt has the same. */
mr_digest mr_digest_salted(const void *bytes, size_t size, mr_salt salt);
mr_digest mr_digest_of(const void *bytes, size_t size);
/* Reads the digest that a file's name starts with, and returns the rest of the name; NULL if there is none.
 */
const char *mr_digest_parse(const char *name, mr_digest *digest);

/* Of a file in the folder `kind`; without a name, of that folder. */
mr_disk_path mr_disk_index_locate(const mr_disk_index *index, const char *kind, const mr_digest *name);
/* Brings the index up to date with the folder. */
moraine_status mr_disk_index_refresh(mr_disk_index *index, moraine_error *error);
void mr_disk_index_clear(mr_disk_index *index);
/* What an entry of these tokens is written with. */
mr_identity mr_disk_index_identity(const mr_disk_index *index, const moraine_token *tokens, uint32_t count);
/* Whether this engine can restore the entry. */
bool mr_disk_index_owns(const mr_disk_index *index, const mr_disk_entry *entry);
/* How many of `tokens` the entry starts with; 0 if it is of no use to this engine. */
uint32_t mr_disk_index_common_prefix(const mr_disk_index *index, const mr_disk_entry *entry,
                                     const moraine_token *tokens, uint32_t count);
/* Whether the entry is a prefix of the query, which has the index's salt, and the query may resume from
 * it. */
bool mr_disk_index_is_prefix(const mr_disk_index *index, const mr_disk_entry *entry,
                             const mr_prefix_query *query);
/* Removes the entry's file. Its blobs go at the next write. */
void mr_disk_index_remove(const mr_disk_index *index, mr_disk_entry *entry);
/* Reads and checks a blob. If that fails, the entry is removed; for lack of RAM, only from this index. */
bool mr_disk_index_read_blob(const mr_disk_index *index, mr_disk_entry *entry, uint32_t blob, void *to);

#endif
