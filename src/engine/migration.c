/* Verifying an entry of Moraine 0.1.0: the logits over its KV page must match those over the model's own. */
#include "engine/migration.h"

#include "base/callbacks.h"
#include "base/os_write.h"
#include "engine/engine.h"
#include "format/gguf.h"

#include <stdlib.h>
#include <string.h>

enum { PREFIX_TOKENS = 64, PROBE_TOKENS = 8 };
/* Of the logits' relative error. The CPU repeats itself exactly. With a GPU, rounding depends on where each
 * expert was. */
#define CPU_TOLERANCE 2e-4
#define GPU_TOLERANCE 1.5e-2

typedef struct probe {
    moraine_sequence *sequence;
    void *page, *checkpoint;
    float *logits; /* [PROBE_TOKENS][vocabulary], with the model's own KV cache */
    uint32_t vocabulary;
    double squares, error_squares;
} probe;

static void keep_logits(void *user, size_t position, const float *logits) {
    const probe *p = user;
    memcpy(p->logits + position % PROBE_TOKENS * p->vocabulary, logits, p->vocabulary * sizeof *logits);
}

static void compare_logits(void *user, size_t position, const float *logits) {
    probe *p = user;
    const float *own = p->logits + position % PROBE_TOKENS * p->vocabulary;
    for (uint32_t i = 0; i < p->vocabulary; i++) {
        const double difference = logits[i] - own[i];
        p->squares += (double)own[i] * own[i];
        p->error_squares += difference * difference;
    }
}

/* Prefills `count` tokens, and then some more twice: over its own KV cache, and over that in `p->page`. Only
 * the back end knows a page's layout, so the logits are compared. */
static moraine_status run_probe(probe *p, const moraine_token *tokens, uint32_t count, bool *agrees,
                                moraine_error *error) {
    moraine_sequence *sequence = p->sequence;
    mr_backend *backend = sequence->engine->backend;
    moraine_feed feed = {.size = sizeof feed, .tokens = tokens, .count = count, .user = p};
    moraine_sequence_clear(sequence);
    MR_TRY(moraine_sequence_feed(sequence, &feed, error));
    MR_TRY(backend->ops->checkpoint_save(backend, sequence->state, p->checkpoint, error));
    feed.count = MR_MIN(count, PROBE_TOKENS);
    feed.all_logits = true;
    feed.on_logits = keep_logits;
    MR_TRY(moraine_sequence_feed(sequence, &feed, error));

    MR_TRY(backend->ops->page_load(backend, sequence->state, 0, p->page, error));
    MR_TRY(backend->ops->checkpoint_load(backend, sequence->state, p->checkpoint, error));
    sequence->count = count;
    p->squares = p->error_squares = 0;
    feed.on_logits = compare_logits;
    MR_TRY(moraine_sequence_feed(sequence, &feed, error));
    const double tolerance = mr_engine_has_gpu(sequence->engine) ? GPU_TOLERANCE : CPU_TOLERANCE;
    *agrees = p->error_squares <= tolerance * tolerance * p->squares;
    return MORAINE_OK;
}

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
    const uint32_t most = MR_MIN(MR_MIN(file->count, PREFIX_TOKENS), engine->plan.max_context / 2);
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
                                 const moraine_options *callbacks, probe *p, size_t candidates,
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
        if (alike == entry && count && mr_disk_index_read_blob(index, entry, 1, p->page)) {
            MR_TRY(run_probe(p, mr_entry_tokens(entry->file), count, &agrees, error));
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
    const mr_saved_format *format = &engine->backend->saved;
    const uint32_t vocabulary = engine->model->info.vocabulary;
    probe p = {.page = malloc(format->page_bytes),
               .checkpoint = malloc(format->checkpoint_bytes),
               .logits = calloc((size_t)PROBE_TOKENS * vocabulary, sizeof(float)),
               .vocabulary = vocabulary};
    found->names = calloc(candidates, sizeof *found->names);
    moraine_status status = p.page && p.checkpoint && p.logits && found->names
                                ? moraine_sequence_new(engine, &p.sequence, error)
                                : mr_fail_memory(error, "taking over saved conversations");
    if (status == MORAINE_OK)
        status = verify_all(engine, index, callbacks, &p, candidates, found, error);
    moraine_sequence_free(p.sequence);
    free(p.logits);
    free(p.checkpoint);
    free(p.page);
    return status;
}
