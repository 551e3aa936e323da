/* Reading and indexing the disk cache's files, none of which is trusted to be intact. */
#include "prefix_cache/disk_read.h"

#include "base/callbacks.h"
#include "base/os_shared.h"
#include "base/os_write.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { HALF_DIGITS = 16, MOST_TOKENS = 1 << 24 };
#define LARGEST_BLOB (64 * MR_GIB) /* so that sums of sizes cannot overflow */

mr_digest mr_digest_salted(const void *bytes, size_t size, mr_salt salt) {
    XXH128_hash_t hash = XXH3_128bits_withSeed(bytes, size, salt.low);
    return (mr_digest){hash.high64, hash.low64};
}

mr_digest mr_digest_of(const void *bytes, size_t size) {
    return mr_digest_salted(bytes, size, (mr_salt){0});
}

const char *mr_digest_parse(const char *name, mr_digest *digest) {
    if (strspn(name, "0123456789abcdef") != 2 * (size_t)HALF_DIGITS)
        return NULL;
    char high[HALF_DIGITS + 1] = "";
    digest->high = strtoull(memcpy(high, name, HALF_DIGITS), NULL, 16);
    digest->low = strtoull(name + HALF_DIGITS, NULL, 16);
    return name + 2 * (size_t)HALF_DIGITS;
}

mr_disk_path mr_disk_index_locate(const mr_disk_index *index, const char *kind, const mr_digest *name) {
    mr_disk_path path;
    if (name)
        snprintf(path.text, sizeof path.text, "%s/%s/%016" PRIx64 "%016" PRIx64, index->folder, kind,
                 name->high, name->low);
    else
        snprintf(path.text, sizeof path.text, "%s/%s", index->folder, kind);
    return path;
}

void mr_disk_index_remove(const mr_disk_index *index, mr_disk_entry *entry) {
    mr_file_discard(mr_disk_index_locate(index, MR_DISK_CACHE_ENTRIES, &entry->name).text);
    free(entry->file);
    entry->file = NULL;
}

/* An entry that is gone by now was not damaged: another process has made room. */
static void drop_damaged(const mr_disk_index *index, mr_disk_entry *entry, const moraine_error *cause) {
    if (mr_path_exists(mr_disk_index_locate(index, MR_DISK_CACHE_ENTRIES, &entry->name).text))
        mr_notice(index->callbacks, "a saved conversation is dropped, and will be prefilled again: %s",
                  cause->message);
    mr_disk_index_remove(index, entry);
}

static moraine_status refuse(const mr_file *file, const char *cause, moraine_error *error) {
    return mr_fail(error, MORAINE_ERROR_FORMAT, "%s is damaged: its %s is wrong", file->path, cause);
}

static moraine_status read_checked(const mr_file *file, mr_digest name, mr_salt salt, uint64_t size, void *to,
                                   moraine_error *error) {
    if (file->size != size)
        return refuse(file, "size", error);
    MR_TRY(mr_file_read(file, file->data, size, to, error));
    return mr_digest_equal(mr_digest_salted(to, size, salt), name) ? MORAINE_OK
                                                                   : refuse(file, "checksum", error);
}

bool mr_disk_index_read_blob(const mr_disk_index *index, mr_disk_entry *entry, uint32_t blob, void *to) {
    const mr_digest name = entry->file->blobs[blob];
    const mr_disk_path path = mr_disk_index_locate(index, MR_DISK_CACHE_BLOBS, &name);
    mr_file file;
    moraine_error error;
    moraine_status status = mr_file_open(&file, path.text, &error);
    if (status == MORAINE_OK)
        status = read_checked(&file, name, index->salt, mr_blob_bytes(entry->file, blob), to, &error);
    mr_file_close(&file);
    if (status == MORAINE_OK)
        return true;
    if (status == MORAINE_ERROR_MEMORY) {
        free(entry->file);
        entry->file = NULL;
        return false;
    }
    drop_damaged(index, entry, &error);
    mr_file_discard(path.text); /* or the next write would take it to be intact */
    return false;
}

static bool has_pictures(const moraine_token *tokens, uint32_t count) {
    bool any = false;
    for (uint32_t i = 0; i < count; i++)
        any |= tokens[i] < 0;
    return any;
}

static moraine_status read_entry(const mr_file *file, mr_disk_entry *entry, moraine_error *error) {
    if (file->size < mr_entry_bytes(1) || file->size > mr_entry_bytes(MOST_TOKENS))
        return refuse(file, "size", error);
    const mr_entry_file *read = entry->file = malloc(file->size);
    if (!read)
        return mr_fail_memory(error, "an entry of the prefix cache");
    MR_TRY(read_checked(file, entry->name, (mr_salt){0}, file->size, entry->file, error));
    if (memcmp(read->magic, MR_DISK_CACHE_MAGIC, sizeof read->magic) != 0 ||
        read->version != MR_DISK_CACHE_VERSION || read->purpose > MR_FOR_SHARING ||
        mr_entry_bytes(read->count) != file->size ||
        MR_MAX(read->identity.checkpoint_bytes, read->identity.page_bytes) > LARGEST_BLOB)
        return refuse(file, "header", error);
    entry->has_pictures = has_pictures(mr_entry_tokens(read), read->count);
    return MORAINE_OK;
}

static moraine_status visit_entry(void *user, const char *name, moraine_error *error) {
    mr_disk_index *index = user;
    mr_digest digest;
    const char *rest = mr_digest_parse(name, &digest);
    if (!rest || *rest)
        return MORAINE_OK;
    mr_disk_entry *entry = index->entries;
    while (entry && !mr_digest_equal(entry->name, digest))
        entry = entry->next;
    if (!entry) {
        if (!(entry = malloc(sizeof *entry)))
            return mr_fail_memory(error, "an entry of the prefix cache");
        *entry = (mr_disk_entry){.next = index->entries, .name = digest};
        mr_file file;
        moraine_error cause;
        moraine_status status =
            mr_file_open(&file, mr_disk_index_locate(index, MR_DISK_CACHE_ENTRIES, &digest).text, &cause);
        if (status == MORAINE_OK)
            status = read_entry(&file, entry, &cause);
        mr_file_close(&file);
        if (status == MORAINE_ERROR_MEMORY) {
            free(entry);
            return mr_fail(error, status, "%s", cause.message);
        }
        index->entries = entry;
        if (status != MORAINE_OK)
            drop_damaged(index, entry, &cause);
    }
    entry->listed = true;
    return MORAINE_OK;
}

/* A damaged entry stays known while its file is there, so that it is reported once even if it cannot be
 * removed. */
static void forget_unlisted(mr_disk_index *index) {
    for (mr_disk_entry **link = &index->entries; *link;) {
        mr_disk_entry *entry = *link;
        if (entry->listed) {
            entry->listed = false;
            link = &entry->next;
        } else {
            *link = entry->next;
            free(entry->file);
            free(entry);
        }
    }
}

moraine_status mr_disk_index_refresh(mr_disk_index *index, moraine_error *error) {
    moraine_status status = mr_folder_list(mr_disk_index_locate(index, MR_DISK_CACHE_ENTRIES, NULL).text,
                                           visit_entry, index, error);
    forget_unlisted(index);
    return status;
}

void mr_disk_index_clear(mr_disk_index *index) {
    forget_unlisted(index);
}

static mr_identity identity_of(const mr_disk_index *index, const mr_weights_id *id, bool pictures) {
    const mr_digest weights = pictures ? id->pictures : id->text;
    return (mr_identity){{weights.high ^ index->salt.high, weights.low ^ index->salt.low},
                         index->form.layout,
                         index->form.checkpoint_bytes,
                         index->form.page_bytes};
}

mr_identity mr_disk_index_identity(const mr_disk_index *index, const moraine_token *tokens, uint32_t count) {
    return identity_of(index, &index->weights, has_pictures(tokens, count));
}

static bool is_labelled(const mr_disk_index *index, const mr_disk_entry *entry, const mr_weights_id *id) {
    const mr_identity identity = identity_of(index, id, entry->has_pictures);
    return memcmp(&entry->file->identity, &identity, sizeof identity) == 0;
}

bool mr_disk_index_owns(const mr_disk_index *index, const mr_disk_entry *entry) {
    if (!entry->file)
        return false;
    bool owns = is_labelled(index, entry, &index->weights) || is_labelled(index, entry, &index->provisional);
    for (size_t i = 0; i < index->migrated.count && !owns && !index->salt.high; i++)
        owns = mr_digest_equal(index->migrated.names[i], entry->name);
    return owns;
}

uint32_t mr_disk_index_common_prefix(const mr_disk_index *index, const mr_disk_entry *entry,
                                     const moraine_token *tokens, uint32_t count) {
    return mr_disk_index_owns(index, entry)
               ? mr_common_prefix(mr_entry_tokens(entry->file), entry->file->count, tokens, count)
               : 0;
}

bool mr_disk_index_is_prefix(const mr_disk_index *index, const mr_disk_entry *entry,
                             const mr_prefix_query *query) {
    return entry->file &&
           mr_disk_index_common_prefix(index, entry, query->tokens, query->count) == entry->file->count &&
           mr_query_accepts(query, entry->file->count, mr_entry_is_unaligned(entry->file));
}
