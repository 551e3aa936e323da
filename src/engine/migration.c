/* Finds the entries that Moraine 0.1.0 saved under this model's id, and probes each first page once. */
#include "engine/migration.h"

#include "base/callbacks.h"
#include "base/os_write.h"
#include "engine/engine.h"
#include "engine/kv_probe.h"
#include "format/gguf.h"

#include <stdlib.h>
#include <string.h>

/* An empty file that says that these very files did not reproduce the entry's first page. It spares later
 * starts the probe. */
static mr_disk_path locate_refusal(const mr_disk_index *index, const mr_disk_entry *entry) {
    const mr_digest pair[] = {index->provisional.text, entry->file->blobs[1]};
    const mr_digest name = mr_digest_of(pair, sizeof pair);
    return mr_disk_index_locate(index, MR_DISK_CACHE_HASHES, &name);
}

static bool is_candidate(const moraine_engine *engine, const mr_disk_index *index,
                         const mr_disk_entry *entry) {
    const mr_model *model = engine->model->files;
    const mr_saved_format *format = &engine->backend->saved;
    const mr_identity old = {
        {model->fingerprint ^ mr_gguf_mtime_hash(model->gguf) ^ model->steering_fingerprint,
         model->mtp_fingerprint},
        format->layout,
        format->checkpoint_bytes,
        format->page_bytes};
    if (model->ratios_corrected) /* 0.1.0 ran such a file with the wrong attention */
        return false;
    if (model->weights.dims.yarn.original_context) /* and had no YaRN */
        return false;
    return entry->file && memcmp(&entry->file->identity, &old, sizeof old) == 0 &&
           (model->mmproj || !entry->has_pictures) && !mr_path_exists(locate_refusal(index, entry).text);
}

/* Those before the first picture. */
static uint32_t prefix_length(const moraine_engine *engine, const mr_entry_file *file) {
    const uint32_t most = MR_MIN(MR_MIN(file->count, MR_KV_PROBE_TOKENS), engine->plan.max_context / 2);
    uint32_t count = 0;
    while (count < most && (uint32_t)mr_entry_tokens(file)[count] < engine->model->info.vocabulary)
        count++;
    return count;
}

static bool is_found(const mr_entry_names *found, const mr_disk_entry *entry) {
    for (size_t i = 0; i < found->count; i++)
        if (mr_digest_equal(found->names[i], entry->name))
            return true;
    return false;
}

/* An earlier candidate with the same first page, whose verdict holds for `entry` too; or else `entry`. */
static const mr_disk_entry *first_alike(const moraine_engine *engine, const mr_disk_index *index,
                                        const mr_disk_entry *entry) {
    const mr_disk_entry *other = index->entries;
    while (other != entry &&
           (!other->file || !mr_digest_equal(other->file->blobs[1], entry->file->blobs[1]) ||
            !is_candidate(engine, index, other)))
        other = other->next;
    return other;
}

static moraine_status verify_all(moraine_engine *engine, const mr_disk_index *index,
                                 const moraine_options *callbacks, void *page, size_t candidates,
                                 mr_entry_names *found, moraine_error *error) {
    const char *stage = "taking over saved conversations";
    size_t done = 0;
    for (mr_disk_entry *entry = index->entries; entry; entry = entry->next) {
        if (!is_candidate(engine, index, entry))
            continue;
        MR_TRY(mr_progress(callbacks, stage, done++, candidates, error));
        const mr_disk_entry *alike = first_alike(engine, index, entry);
        const uint32_t count = prefix_length(engine, entry->file);
        bool agrees = is_found(found, alike);
        if (alike == entry && count && mr_disk_index_read_blob(index, entry, 1, page)) {
            MR_TRY(mr_kv_probe(engine, mr_entry_tokens(entry->file), count, page, &agrees, error));
            if (!agrees)
                mr_file_replace(locate_refusal(index, entry).text, "", 0, NULL);
        }
        if (agrees)
            found->names[found->count++] = entry->name;
    }
    return mr_progress(callbacks, stage, candidates, candidates, error);
}

moraine_status mr_migration_find(void *context, const mr_disk_index *index, const moraine_options *callbacks,
                                 mr_entry_names *found, moraine_error *error) {
    moraine_engine *engine = context;
    size_t candidates = 0;
    for (const mr_disk_entry *entry = index->entries; entry; entry = entry->next)
        candidates += is_candidate(engine, index, entry);
    if (candidates == 0)
        return MORAINE_OK;
    void *page = malloc(engine->backend->saved.page_bytes);
    found->names = calloc(candidates, sizeof *found->names);
    const moraine_status status = page && found->names
                                      ? verify_all(engine, index, callbacks, page, candidates, found, error)
                                      : mr_fail_memory(error, "taking over saved conversations");
    free(page);
    return status;
}
