/* Writing an entry of the disk cache, with LRU eviction down to the cap and removal of unreferenced blobs. */
#include "prefix_cache/disk_write.h"

#include "base/hash.h"
#include "base/os_shared.h"
#include "base/os_write.h"
#include "base/path.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The blobs that stay, and the bytes that they and their entries take. */
typedef struct kept_set {
    mr_digest *slots; /* an open hash table */
    uint32_t mask;
    uint64_t bytes;
    const char *swept; /* the folder that is being listed */
} kept_set;

static bool is_unset(mr_digest digest) {
    return !digest.high && !digest.low;
}

static mr_digest *slot_of(const kept_set *k, mr_digest digest) {
    uint32_t at = (uint32_t)digest.low & k->mask;
    while (!is_unset(k->slots[at]) && !mr_digest_equal(k->slots[at], digest))
        at = (at + 1) & k->mask;
    return &k->slots[at];
}

static bool keep_within(kept_set *k, const mr_entry_file *file, uint64_t cap) {
    uint64_t bytes = k->bytes + mr_entry_bytes(file->count);
    for (uint32_t i = 0; i < mr_entry_blobs(file->count); i++)
        bytes += is_unset(*slot_of(k, file->blobs[i])) ? mr_blob_bytes(file, i) : 0;
    if (bytes > cap)
        return false;
    for (uint32_t i = 0; i < mr_entry_blobs(file->count); i++)
        *slot_of(k, file->blobs[i]) = file->blobs[i];
    k->bytes = bytes;
    return true;
}

/* Only a writer makes temporary files, so under the lock any that are there were left by a kill. */
static moraine_status sweep_file(void *user, const char *name, moraine_error *error) {
    (void)error;
    const kept_set *k = user;
    mr_digest digest;
    const char *rest = mr_digest_parse(name, &digest);
    char path[2 * MR_PATH_MAX];
    if (rest && (*rest == '.' || (!*rest && k->slots && is_unset(*slot_of(k, digest))))) {
        snprintf(path, sizeof path, "%s/%s", k->swept, name);
        mr_file_discard(path);
    }
    return MORAINE_OK;
}

static moraine_status sweep(const mr_disk_index *index, const char *kind, kept_set k, moraine_error *error) {
    const mr_disk_path folder = mr_disk_index_locate(index, kind, NULL);
    k.swept = folder.text;
    return mr_folder_list(folder.text, sweep_file, &k, error);
}

/* Removes the entries that are prefixes of `added` and are redundant beside it. */
static void thin(mr_disk_index *index, const mr_entry_file *added, mr_checkpoint_ref *refs) {
    const mr_prefix_query query = {mr_entry_tokens(added), added->count, index->salt,
                                   .boundaries = index->boundaries};
    size_t count = 0;
    for (mr_disk_entry *entry = index->entries; entry; entry = entry->next)
        if (mr_disk_index_is_prefix(index, entry, &query))
            refs[count++] = (mr_checkpoint_ref){
                .position = entry->file->count, .purpose = entry->file->purpose, .owner = entry};
    refs[count] = (mr_checkpoint_ref){.position = added->count};
    mr_checkpoints_thin(refs, count + 1);
    for (size_t i = 0; i < count; i++)
        if (refs[i].redundant && refs[i].owner)
            mr_disk_index_remove(index, refs[i].owner);
}

static int compare_latest_first(const void *a, const void *b) {
    double x = ((const mr_disk_entry *)((const mr_checkpoint_ref *)a)->owner)->changed;
    double y = ((const mr_disk_entry *)((const mr_checkpoint_ref *)b)->owner)->changed;
    return (x < y) - (x > y);
}

static void evict(mr_disk_index *index, kept_set *k, uint64_t cap, mr_checkpoint_ref *order) {
    size_t count = 0;
    for (mr_disk_entry *entry = index->entries; entry; entry = entry->next) {
        entry->changed =
            mr_file_changed(mr_disk_index_locate(index, MR_DISK_CACHE_ENTRIES, &entry->name).text);
        order[count++].owner = entry;
    }
    qsort(order, count, sizeof *order, compare_latest_first);
    for (size_t i = 0; i < count; i++) {
        mr_disk_entry *entry = order[i].owner;
        if (!entry->file || !keep_within(k, entry->file, cap))
            mr_disk_index_remove(index, entry);
    }
}

/* Makes room for `added`, which may be NULL, and is otherwise within the cap. */
static moraine_status prune(mr_disk_index *index, const mr_entry_file *added, uint64_t cap, uint64_t *bytes,
                            moraine_error *error) {
    uint32_t entries = 1, blobs = added ? mr_entry_blobs(added->count) : 0;
    for (const mr_disk_entry *entry = index->entries; entry; entry = entry->next, entries++)
        blobs += entry->file ? mr_entry_blobs(entry->file->count) : 0;
    kept_set k = {.mask = mr_table_mask(blobs)};
    k.slots = calloc((size_t)k.mask + 1, sizeof *k.slots);
    mr_checkpoint_ref *refs = calloc(entries, sizeof *refs);
    moraine_status status = k.slots && refs ? MORAINE_OK : mr_fail_memory(error, "the list of cached files");
    if (status == MORAINE_OK) {
        if (added && keep_within(&k, added, cap))
            thin(index, added, refs);
        evict(index, &k, cap, refs);
        *bytes = k.bytes;
        status = sweep(index, MR_DISK_CACHE_BLOBS, k, error);
    }
    free(refs);
    free(k.slots);
    MR_TRY(status);
    return sweep(index, MR_DISK_CACHE_ENTRIES, (kept_set){0}, error);
}

static moraine_status put(const mr_disk_index *index, const char *kind, mr_digest name, const void *bytes,
                          size_t size, moraine_error *error) {
    const mr_disk_path path = mr_disk_index_locate(index, kind, &name);
    return mr_path_exists(path.text) ? MORAINE_OK : mr_file_replace(path.text, bytes, size, error);
}

/* Relabels the engine's entries with the current id of its weights. Their blobs stay as they are, and so does
 * an entry that cannot be written. */
static moraine_status relabel(mr_disk_index *index, moraine_error *error) {
    bool any = false;
    for (mr_disk_entry *entry = index->entries; entry; entry = entry->next) {
        if (!mr_disk_index_owns(index, entry))
            continue;
        mr_entry_file *file = entry->file;
        const mr_identity old = file->identity;
        file->identity = mr_disk_index_identity(index, mr_entry_tokens(file), file->count);
        if (mr_digest_equal(file->identity.weights, old.weights))
            continue;
        const size_t size = mr_entry_bytes(file->count);
        const bool written =
            put(index, MR_DISK_CACHE_ENTRIES, mr_digest_of(file, size), file, size, NULL) == MORAINE_OK;
        file->identity = old;
        if (written)
            mr_disk_index_remove(index, entry);
        any |= written;
    }
    return any ? mr_disk_index_refresh(index, error) : MORAINE_OK;
}

static moraine_status write_entry(mr_disk_index *index, const mr_snapshot *snapshot,
                                  const mr_entry_file *file, uint64_t cap, uint64_t *bytes,
                                  moraine_error *error) {
    MR_TRY(mr_disk_index_refresh(index, error));
    MR_TRY(relabel(index, error));
    for (const mr_disk_entry *entry = index->entries; entry && file; entry = entry->next)
        if (mr_disk_index_common_prefix(index, entry, snapshot->tokens, file->count) == file->count &&
            entry->file->count == file->count) {
            mr_file_touch(mr_disk_index_locate(index, MR_DISK_CACHE_ENTRIES, &entry->name).text);
            file = NULL;
        }
    /* Blobs of no entry go first, even if the new one has the same: they may be what a damaged one left. */
    MR_TRY(prune(index, NULL, cap, bytes, error));
    if (!file)
        return MORAINE_OK;
    MR_TRY(prune(index, file, cap, bytes, error));
    for (uint32_t i = 0; i < mr_entry_blobs(file->count); i++)
        MR_TRY(put(index, MR_DISK_CACHE_BLOBS, file->blobs[i],
                   i ? snapshot->pages[i - 1]->bytes : snapshot->checkpoint, mr_blob_bytes(file, i), error));
    const size_t size = mr_entry_bytes(file->count);
    return put(index, MR_DISK_CACHE_ENTRIES, mr_digest_of(file, size), file, size, error);
}

static moraine_status describe(const mr_disk_index *index, const mr_snapshot *snapshot, mr_purpose purpose,
                               uint64_t cap, mr_entry_file **made, moraine_error *error) {
    const mr_identity own = mr_disk_index_identity(index, snapshot->tokens, snapshot->count),
                      *identity = &own;
    const uint32_t count = snapshot->count, pages = mr_pages_of(count);
    const uint64_t bytes = mr_entry_bytes(count) + identity->checkpoint_bytes + pages * identity->page_bytes;
    if (bytes > cap)
        return mr_fail(error, MORAINE_ERROR_IO, "one of %u tokens takes %.0f MiB: raise --cache-disk", count,
                       (double)bytes / MR_MIB);
    mr_entry_file *file = *made = malloc(mr_entry_bytes(count));
    if (!file)
        return mr_fail_memory(error, "an entry of the prefix cache");
    *file = (mr_entry_file){
        .version = MR_DISK_CACHE_VERSION, .identity = *identity, .count = count, .purpose = purpose};
    memcpy(file->magic, MR_DISK_CACHE_MAGIC, sizeof file->magic);
    file->blobs[0] = mr_digest_salted(snapshot->checkpoint, identity->checkpoint_bytes, index->salt);
    for (uint32_t i = 0; i < pages; i++) {
        mr_kv_page *page = snapshot->pages[i];
        if (is_unset(page->digest))
            page->digest = mr_digest_salted(page->bytes, identity->page_bytes, index->salt);
        file->blobs[1 + i] = page->digest;
    }
    memcpy(file->blobs + 1 + pages, snapshot->tokens, count * sizeof *snapshot->tokens);
    return MORAINE_OK;
}

moraine_status mr_disk_index_write(mr_disk_index *index, const mr_snapshot *snapshot, mr_purpose purpose,
                                   uint64_t cap, uint64_t *bytes, moraine_error *error) {
    mr_entry_file *file = NULL;
    index->salt = snapshot ? snapshot->salt : (mr_salt){0};
    if (snapshot)
        MR_TRY(describe(index, snapshot, purpose, cap, &file, error));
    const moraine_status status = write_entry(index, snapshot, file, cap, bytes, error);
    free(file);
    return status;
}
