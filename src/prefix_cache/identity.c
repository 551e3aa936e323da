/* Hashing the model's files, and the records that spare doing so at every start. */
#include "prefix_cache/identity.h"

#include "base/os_direct.h"
#include "base/os_disk.h"
#include "base/os_process.h"
#include "base/os_write.h"

#include <inttypes.h>
#include <string.h>

#define MAGIC "MRHASHES"
#define CHUNK_BYTES (4 * MR_MIB)
#define RECORD_EVERY MR_GIB /* bytes, which is the most that a killed process loses */

enum { BY_VERSION = 1, BY_CONTENT };

/* ---- Records ---- */

/* The hash of a file's first bytes. It is a chain over their chunks, so a later process can carry it on. */
typedef struct progress {
    uint64_t bytes;
    mr_digest hash;
} progress;

typedef struct record {
    char magic[8];
    uint64_t volume, index, size;
    int64_t modified, changed;
    progress hashed;
    mr_digest checksum; /* of all that precedes it */
} record;

/* File systems that keep no true ctime, such as FAT and SquashFS, report whole seconds. */
static bool has_reliable_version(const mr_file *file) {
    return file->descriptor >= 0 && file->version.changed % 1000000000 != 0;
}

static record record_of(const mr_file *file, progress hashed) {
    const mr_file_version *v = &file->version;
    record made = {MAGIC, v->volume, v->index, v->size, v->modified, v->changed, .hashed = hashed};
    made.checksum = mr_digest_of(&made, offsetof(record, checksum));
    return made;
}

static mr_path locate(const char *folder, const mr_file *file) {
    return mr_path_of("%s/%" PRIx64 "-%" PRIx64, folder, file->version.volume, file->version.index);
}

static progress look_up(const char *folder, const mr_file *file) {
    const int stored =
        has_reliable_version(file) ? mr_descriptor_open(locate(folder, file).text, MR_OPEN_READ) : -1;
    if (stored < 0)
        return (progress){0};
    record read = {0};
    mr_descriptor_read(stored, 0, &read, sizeof read);
    mr_descriptor_close(stored);
    const record expected = record_of(file, read.hashed);
    const bool ok = memcmp(&read, &expected, sizeof read) == 0 && read.hashed.bytes <= file->size;
    return ok ? read.hashed : (progress){0};
}

/* A record that cannot be written costs only the hashing, at the next start. */
static void save_record(const char *folder, const mr_file *file, progress hashed) {
    const record made = record_of(file, hashed);
    if (has_reliable_version(file))
        mr_file_replace(locate(folder, file).text, &made, sizeof made, NULL);
}

/* ---- Hashing ---- */

/* Goes on for RECORD_EVERY bytes, or until the file ends or `*stop` is set. Returns false if it cannot read.
 * Direct reads leave the page cache to the experts. */
static bool hash_more(const mr_file *file, const atomic_bool *stop, progress *hashed) {
    void *chunk = mr_pages_alloc(CHUNK_BYTES);
    mr_direct *direct = file->descriptor >= 0 ? mr_direct_open(file) : NULL;
    const uint64_t end = MR_MIN(file->size, hashed->bytes + RECORD_EVERY);
    bool ok = chunk;
    while (ok && hashed->bytes < end && !*stop) {
        const uint64_t at = hashed->bytes;
        const size_t bytes = MR_MIN(end - at, CHUNK_BYTES);
        ok = (direct && mr_direct_read(direct, at, CHUNK_BYTES, chunk) == bytes) ||
             mr_file_read(file, file->data + at, bytes, chunk, NULL) == MORAINE_OK;
        const mr_digest pair[] = {hashed->hash, mr_digest_of(chunk, bytes)};
        *hashed = (progress){at + bytes, mr_digest_of(pair, sizeof pair)};
    }
    mr_direct_close(direct);
    mr_pages_free(chunk, CHUNK_BYTES);
    return ok;
}

/* ---- Identities ---- */

static void add_file(mr_weights_id *id, bool is_encoder, mr_digest file) {
    const mr_digest pair[] = {id->pictures, file};
    id->pictures = mr_digest_of(pair, sizeof pair);
    if (!is_encoder)
        id->text = id->pictures;
}

mr_weights_id mr_identity_by_version(const mr_weight_files *files, uint64_t variant) {
    mr_weights_id id = {.pictures = {BY_VERSION, variant}};
    for (size_t i = 0; i < files->count; i++) {
        mr_digest unique = {0};
        if (!has_reliable_version(files->files[i]) && !mr_entropy(&unique, sizeof unique))
            unique = (mr_digest){mr_process_id(), (uint64_t)(mr_seconds() * 1e9)};
        add_file(&id, i >= files->text_count,
                 record_of(files->files[i], (progress){.hash = unique}).checksum);
    }
    return id;
}

bool mr_identity_by_content(const mr_weight_files *files, uint64_t variant, const char *folder,
                            uint64_t most_bytes, const atomic_bool *stop, mr_weights_id *id) {
    mr_weights_id made = {.pictures = {BY_CONTENT, variant}};
    for (size_t i = 0; i < files->count; i++) {
        const mr_file *file = files->files[i];
        progress hashed = look_up(folder, file);
        if (file->size - hashed.bytes > most_bytes)
            return false;
        most_bytes -= file->size - hashed.bytes;
        while (hashed.bytes < file->size) {
            if (*stop || !hash_more(file, stop, &hashed) || mr_weight_files_check(files, NULL) != MORAINE_OK)
                return false;
            save_record(folder, file, hashed);
        }
        add_file(&made, i >= files->text_count, hashed.hash);
    }
    *id = made;
    return true;
}
