/* Reading the conversation cache's files, which anything may have happened to. */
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

mr_disk_path mr_disk_index_locate(const mr_disk_index *shelf, const char *kind, const mr_digest *name) {
    mr_disk_path path;
    if (name)
        snprintf(path.text, sizeof path.text, "%s/%s/%016" PRIx64 "%016" PRIx64, shelf->folder, kind,
                 name->high, name->low);
    else
        snprintf(path.text, sizeof path.text, "%s/%s", shelf->folder, kind);
    return path;
}

void mr_disk_index_remove(const mr_disk_index *shelf, mr_disk_entry *entry) {
    mr_file_discard(mr_disk_index_locate(shelf, MR_DISK_CACHE_ENTRIES, &entry->name).text);
    free(entry->file);
    entry->file = NULL;
}

/* An entry that is gone by now was not damaged: another process has made room. */
static void drop_damaged(const mr_disk_index *shelf, mr_disk_entry *entry, const moraine_error *fault) {
    if (mr_path_exists(mr_disk_index_locate(shelf, MR_DISK_CACHE_ENTRIES, &entry->name).text))
        mr_notice(shelf->callbacks, "a remembered conversation is dropped, and will be read again: %s",
                  fault->message);
    mr_disk_index_remove(shelf, entry);
}

static moraine_status refuse(const mr_file *file, const char *fault, moraine_error *error) {
    return mr_fail(error, MORAINE_ERROR_FORMAT, "%s is damaged: its %s is wrong", file->path, fault);
}

static moraine_status read_checked(const mr_file *file, mr_digest name, mr_salt salt, uint64_t size, void *to,
                                   moraine_error *error) {
    if (file->size != size)
        return refuse(file, "size", error);
    MR_TRY(mr_file_read(file, file->data, size, to, error));
    return mr_digest_equal(mr_digest_salted(to, size, salt), name) ? MORAINE_OK
                                                                   : refuse(file, "checksum", error);
}

bool mr_disk_index_read_blob(const mr_disk_index *shelf, mr_disk_entry *entry, uint32_t blob, void *to) {
    const mr_digest name = entry->file->blobs[blob];
    const mr_disk_path path = mr_disk_index_locate(shelf, MR_DISK_CACHE_BLOBS, &name);
    mr_file file;
    moraine_error error;
    moraine_status status = mr_file_open(&file, path.text, &error);
    if (status == MORAINE_OK)
        status = read_checked(&file, name, shelf->salt, mr_blob_bytes(entry->file, blob), to, &error);
    mr_file_close(&file);
    if (status == MORAINE_OK)
        return true;
    if (status == MORAINE_ERROR_MEMORY) {
        free(entry->file);
        entry->file = NULL;
        return false;
    }
    drop_damaged(shelf, entry, &error);
    mr_file_discard(path.text); /* or the next write would take it for sound */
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
        return mr_fail_memory(error, "a remembered conversation");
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
    mr_disk_index *shelf = user;
    mr_digest digest;
    const char *rest = mr_digest_parse(name, &digest);
    if (!rest || *rest)
        return MORAINE_OK;
    mr_disk_entry *entry = shelf->entries;
    while (entry && !mr_digest_equal(entry->name, digest))
        entry = entry->next;
    if (!entry) {
        if (!(entry = malloc(sizeof *entry)))
            return mr_fail_memory(error, "a remembered conversation");
        *entry = (mr_disk_entry){.next = shelf->entries, .name = digest};
        mr_file file;
        moraine_error fault;
        moraine_status status =
            mr_file_open(&file, mr_disk_index_locate(shelf, MR_DISK_CACHE_ENTRIES, &digest).text, &fault);
        if (status == MORAINE_OK)
            status = read_entry(&file, entry, &fault);
        mr_file_close(&file);
        if (status == MORAINE_ERROR_MEMORY) {
            free(entry);
            return mr_fail(error, status, "%s", fault.message);
        }
        shelf->entries = entry;
        if (status != MORAINE_OK)
            drop_damaged(shelf, entry, &fault);
    }
    entry->listed = true;
    return MORAINE_OK;
}

/* A damaged entry stays known while its file is there, so that it is reported once even if it cannot be
 * removed. */
static void forget_unlisted(mr_disk_index *shelf) {
    for (mr_disk_entry **link = &shelf->entries; *link;) {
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

moraine_status mr_disk_index_refresh(mr_disk_index *shelf, moraine_error *error) {
    moraine_status status = mr_folder_list(mr_disk_index_locate(shelf, MR_DISK_CACHE_ENTRIES, NULL).text,
                                           visit_entry, shelf, error);
    forget_unlisted(shelf);
    return status;
}

void mr_disk_index_clear(mr_disk_index *shelf) {
    forget_unlisted(shelf);
}

static mr_identity identity_of(const mr_disk_index *shelf, const mr_weights_id *id, bool pictures) {
    const mr_digest weights = pictures ? id->pictures : id->text;
    return (mr_identity){{weights.high ^ shelf->salt.high, weights.low ^ shelf->salt.low},
                         shelf->form.layout,
                         shelf->form.checkpoint_bytes,
                         shelf->form.page_bytes};
}

mr_identity mr_disk_index_identity(const mr_disk_index *shelf, const moraine_token *tokens, uint32_t count) {
    return identity_of(shelf, &shelf->weights, has_pictures(tokens, count));
}

static bool is_labelled(const mr_disk_index *shelf, const mr_disk_entry *entry, const mr_weights_id *id) {
    const mr_identity identity = identity_of(shelf, id, entry->has_pictures);
    return memcmp(&entry->file->identity, &identity, sizeof identity) == 0;
}

bool mr_disk_index_owns(const mr_disk_index *shelf, const mr_disk_entry *entry) {
    if (!entry->file)
        return false;
    bool owns = is_labelled(shelf, entry, &shelf->weights) || is_labelled(shelf, entry, &shelf->provisional);
    for (size_t i = 0; i < shelf->migrated.count && !owns && !shelf->salt.high; i++)
        owns = mr_digest_equal(shelf->migrated.names[i], entry->name);
    return owns;
}

uint32_t mr_disk_index_common_prefix(const mr_disk_index *shelf, const mr_disk_entry *entry,
                                     const moraine_token *tokens, uint32_t count) {
    return mr_disk_index_owns(shelf, entry)
               ? mr_common_prefix(mr_entry_tokens(entry->file), entry->file->count, tokens, count)
               : 0;
}

bool mr_disk_index_is_prefix(const mr_disk_index *shelf, const mr_disk_entry *entry,
                             const mr_prefix_query *lookup) {
    return entry->file &&
           mr_disk_index_common_prefix(shelf, entry, lookup->tokens, lookup->count) == entry->file->count &&
           mr_query_accepts(lookup, entry->file->count, mr_entry_is_unaligned(entry->file));
}
