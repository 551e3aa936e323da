#include "prefix_cache/disk_cache.h"

#include "base/callbacks.h"
#include "base/os_process.h"
#include "base/os_shared.h"
#include "base/path.h"
#include "prefix_cache/disk_write.h"
#include "prefix_cache/identity.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    QUEUE = 64,
    LONGEST_FOLDER = MR_PATH_MAX - 64, /* leaves room for a file's name */
    SUPERSEDED_BY = 2,                 /* a snapshot is not written if this many queued ones continue it */
};

#define DEFAULT_CAP (20 * MR_GIB)
#define HASHED_AT_ONCE (64 * MR_MIB) /* more is hashed in the background */
/* How long the writer tries for the lock: on its own, and while the engine's thread waits for it. */
#define LOCK_SECONDS 30.0
#define AWAITED_LOCK_SECONDS 3.0

typedef struct order {
    mr_snapshot *snapshot; /* NULL only tidies the folder */
    mr_purpose purpose;    /* the snapshot's own may change meanwhile */
    bool withdrawn;
} order;

struct mr_disk_cache {
    char folder[LONGEST_FOLDER];
    uint64_t cap;
    const mr_weight_files *files;
    uint64_t steering;
    mr_disk_index reading, writing; /* the engine's view and the writer's */
    bool failure_told;
    pthread_t writer, hasher;
    bool has_hasher;
    _Atomic uint64_t bytes;
    atomic_bool closing;

    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t changed;
    order orders[QUEUE];
    uint64_t queued, written, collected;
    mr_weights_id weights;
    bool awaited, holds_lock;
    double refused_since, refused_at; /* the first and the latest of a run of failures to get the lock */
    moraine_error failure;            /* the first */
};

/* ---- The writer ---- */

/* A disk that is slower than the conversation gets only its latest turns. */
static bool is_superseded(const mr_disk_cache *a, order next) {
    if (!next.snapshot || next.purpose != MR_FOR_NEXT_TURN)
        return false;
    const mr_snapshot *own = next.snapshot;
    uint32_t longer = 0;
    for (uint64_t i = a->written + 1; i < a->queued; i++) {
        const mr_snapshot *other = a->orders[i % QUEUE].snapshot;
        longer += other && mr_digest_equal(own->salt, other->salt) &&
                  mr_common_prefix(own->tokens, own->count, other->tokens, other->count) == own->count;
    }
    return longer >= SUPERSEDED_BY;
}

/* Called with the mutex held. A run of failures goes on from one order to the next, so that a whole queue
 * takes no longer than one order. */
static moraine_status take_lock(mr_disk_cache *a, const order *next, int *lock, moraine_error *error) {
    const mr_disk_path path = mr_disk_index_locate(&a->writing, "lock", NULL);
    for (;;) {
        pthread_mutex_unlock(&a->mutex);
        const moraine_status status = mr_lock_take(path.text, 0, lock, error);
        pthread_mutex_lock(&a->mutex);
        const double now = mr_seconds();
        if (now - a->refused_at > AWAITED_LOCK_SECONDS)
            a->refused_since = now;
        a->refused_at = status == MORAINE_OK ? 0 : now;
        if (status == MORAINE_OK || next->withdrawn || a->closing ||
            now - a->refused_since > (a->awaited ? AWAITED_LOCK_SECONDS : LOCK_SECONDS))
            return status;
        mr_cond_wait_for(&a->changed, &a->mutex, 0.01);
    }
}

/* Called with the mutex held. */
static moraine_status carry_out(mr_disk_cache *a, const order *next, moraine_error *error) {
    int lock;
    MR_TRY(take_lock(a, next, &lock, error));
    const bool wanted = !next->withdrawn;
    a->writing.weights = a->weights;
    a->holds_lock = true;
    pthread_mutex_unlock(&a->mutex);
    moraine_status status = MORAINE_OK;
    uint64_t bytes = a->bytes;
    if (wanted && mr_weight_files_check(a->files, NULL) == MORAINE_OK)
        status = mr_disk_index_write(&a->writing, next->snapshot, next->purpose, a->cap, &bytes, error);
    if (status == MORAINE_OK)
        a->bytes = bytes;
    mr_lock_release(lock);
    pthread_mutex_lock(&a->mutex);
    a->holds_lock = false;
    return status;
}

static void *write_orders(void *user) {
    mr_disk_cache *a = user;
    pthread_mutex_lock(&a->mutex);
    while (!a->closing) {
        if (a->written == a->queued) {
            pthread_cond_wait(&a->changed, &a->mutex);
            continue;
        }
        const order *next = &a->orders[a->written % QUEUE];
        moraine_error error;
        if (!is_superseded(a, *next) && carry_out(a, next, &error) != MORAINE_OK && !next->withdrawn &&
            a->failure.status == MORAINE_OK)
            a->failure = error;
        a->written++;
        pthread_cond_broadcast(&a->changed);
    }
    pthread_mutex_unlock(&a->mutex);
    return NULL;
}

static bool enqueue(mr_disk_cache *a, order next) {
    pthread_mutex_lock(&a->mutex);
    const bool has_room = a->queued - a->collected < QUEUE;
    if (has_room)
        a->orders[a->queued++ % QUEUE] = next;
    pthread_cond_broadcast(&a->changed);
    pthread_mutex_unlock(&a->mutex);
    return has_room;
}

bool mr_disk_cache_write(mr_disk_cache *a, mr_snapshot *snapshot) {
    return enqueue(
        a, (order){.snapshot = snapshot, .purpose = snapshot->unaligned ? MR_FOR_EDITS : snapshot->purpose});
}

mr_snapshot *mr_disk_cache_collect(mr_disk_cache *a) {
    mr_snapshot *done = NULL;
    pthread_mutex_lock(&a->mutex);
    while (!done && a->collected < a->written)
        done = a->orders[a->collected++ % QUEUE].snapshot;
    const bool failed = a->failure.status != MORAINE_OK;
    pthread_mutex_unlock(&a->mutex);
    if (failed && !a->failure_told)
        mr_notice(a->reading.callbacks, "not every conversation will survive a restart: %s",
                  a->failure.message);
    a->failure_told = failed;
    return done;
}

void mr_disk_cache_wait(mr_disk_cache *a) {
    pthread_mutex_lock(&a->mutex);
    a->awaited = true;
    while (a->written < a->queued)
        pthread_cond_wait(&a->changed, &a->mutex);
    a->awaited = false;
    pthread_mutex_unlock(&a->mutex);
}

uint64_t mr_disk_cache_bytes(mr_disk_cache *a) {
    return a->bytes;
}

/* ---- The hasher ---- */

static bool hash_weights(mr_disk_cache *a, uint64_t most_bytes, mr_weights_id *id) {
    return mr_identity_by_content(a->files, a->steering,
                                  mr_disk_index_locate(&a->reading, MR_DISK_CACHE_HASHES, NULL).text,
                                  most_bytes, &a->closing, id);
}

static void *hash_in_background(void *user) {
    mr_disk_cache *a = user;
    mr_weights_id id;
    if (!hash_weights(a, UINT64_MAX, &id))
        return NULL;
    pthread_mutex_lock(&a->mutex);
    a->weights = id;
    pthread_mutex_unlock(&a->mutex);
    enqueue(a, (order){0}); /* which relabels what was written meanwhile */
    return NULL;
}

/* ---- Opening and closing ---- */

static void free_archive(mr_disk_cache *a) {
    mr_disk_index_clear(&a->reading);
    mr_disk_index_clear(&a->writing);
    free(a->reading.migrated.names);
    pthread_cond_destroy(&a->changed);
    pthread_mutex_destroy(&a->mutex);
    free(a);
}

static moraine_status start(mr_disk_cache *a, const mr_disk_cache_config *config,
                            const moraine_options *options, moraine_error *error) {
    const char *directory = options->cache_directory;
    if (snprintf(a->folder, sizeof a->folder, "%s/conversations-%d", directory, MR_DISK_CACHE_VERSION) >=
        LONGEST_FOLDER)
        return mr_fail(error, MORAINE_ERROR_IO, "--cache-dir is too long: %.200s...", directory);
    MR_TRY(mr_folder_create_private(a->folder, error));
    MR_TRY(
        mr_folder_create_private(mr_disk_index_locate(&a->reading, MR_DISK_CACHE_ENTRIES, NULL).text, error));
    MR_TRY(
        mr_folder_create_private(mr_disk_index_locate(&a->reading, MR_DISK_CACHE_BLOBS, NULL).text, error));
    MR_TRY(
        mr_folder_create_private(mr_disk_index_locate(&a->reading, MR_DISK_CACHE_HASHES, NULL).text, error));
    MR_TRY(mr_disk_index_refresh(&a->reading, error));
    MR_TRY(config->find_migrated(config->context, &a->reading, options, &a->reading.migrated, error));
    a->writing.migrated = a->reading.migrated;
    const bool hashed = hash_weights(a, HASHED_AT_ONCE, &a->weights);
    enqueue(a, (order){0}); /* the cap may be new, and the last run may have been killed */
    if (pthread_create(&a->writer, NULL, write_orders, a) != 0)
        return mr_fail_memory(error, "the thread that saves conversations");
    /* Without this thread, conversations are only tied to these files rather than to their bytes. */
    a->has_hasher = !hashed && pthread_create(&a->hasher, NULL, hash_in_background, a) == 0;
    return MORAINE_OK;
}

moraine_status mr_disk_cache_open(const mr_disk_cache_config *config, const moraine_options *options,
                                  mr_disk_cache **archive, moraine_error *error) {
    mr_disk_cache *a = calloc(1, sizeof *a);
    if (!a)
        return mr_fail_memory(error, "the conversation cache");
    a->cap = options->cache_disk ? options->cache_disk : DEFAULT_CAP;
    a->files = config->files;
    a->steering = config->control_vectors;
    a->weights = mr_identity_by_version(a->files, a->steering);
    a->reading = a->writing = (mr_disk_index){.folder = a->folder,
                                              .form = config->format,
                                              .boundaries = config->boundaries,
                                              .provisional = a->weights};
    a->reading.callbacks = config->callbacks;
    pthread_mutex_init(&a->mutex, NULL);
    mr_cond_init(&a->changed);
    moraine_status status = start(a, config, options, error);
    if (status == MORAINE_OK)
        *archive = a;
    else
        free_archive(a);
    return status;
}

void mr_disk_cache_close(mr_disk_cache *a) {
    pthread_mutex_lock(&a->mutex);
    a->closing = true;
    pthread_cond_broadcast(&a->changed);
    pthread_mutex_unlock(&a->mutex);
    pthread_join(a->writer, NULL);
    if (a->has_hasher)
        pthread_join(a->hasher, NULL);
    free_archive(a);
}

/* ---- Reading ---- */

static mr_disk_entry *find_longest(const mr_disk_index *shelf, const mr_prefix_query *lookup, uint32_t limit,
                                   uint32_t *known) {
    mr_disk_entry *best = NULL;
    for (mr_disk_entry *entry = shelf->entries; entry; entry = entry->next) {
        uint32_t common = mr_disk_index_common_prefix(shelf, entry, lookup->tokens, limit);
        *known = MR_MAX(*known, common);
        if (common && common == entry->file->count && (!best || common > best->file->count) &&
            mr_query_accepts(lookup, common, mr_entry_is_unaligned(entry->file)))
            best = entry;
    }
    return best;
}

/* A folder that cannot be listed is an empty one here; the writer reports it. */
mr_disk_entry *mr_disk_cache_find(mr_disk_cache *a, const mr_prefix_query *lookup, uint32_t limit,
                                  uint32_t *known) {
    a->reading.salt = lookup->salt;
    mr_disk_index_refresh(&a->reading, NULL);
    pthread_mutex_lock(&a->mutex);
    a->reading.weights = a->weights;
    pthread_mutex_unlock(&a->mutex);
    return find_longest(&a->reading, lookup, limit, known);
}

void mr_disk_cache_drop_prefixes(mr_disk_cache *a, const mr_prefix_query *lookup) {
    pthread_mutex_lock(&a->mutex);
    for (uint64_t i = a->written; i < a->queued; i++) {
        order *o = &a->orders[i % QUEUE];
        const mr_snapshot *s = o->snapshot;
        o->withdrawn |= s && mr_digest_equal(s->salt, lookup->salt) &&
                        mr_common_prefix(s->tokens, s->count, lookup->tokens, lookup->count) == s->count;
    }
    for (const uint64_t begun = a->written; a->holds_lock && a->written == begun;)
        pthread_cond_wait(&a->changed, &a->mutex);
    pthread_mutex_unlock(&a->mutex);
    uint32_t known = 0;
    for (mr_disk_entry *entry; (entry = mr_disk_cache_find(a, lookup, lookup->count, &known));)
        mr_disk_index_remove(&a->reading, entry);
}

moraine_status mr_disk_cache_read(mr_disk_cache *a, mr_disk_entry *entry, mr_backend *backend,
                                  mr_state *state, bool *sound, moraine_error *error) {
    const size_t size = MR_MAX(backend->saved.checkpoint_bytes, backend->saved.page_bytes);
    void *buffer = mr_pages_alloc(size);
    if (!buffer)
        return mr_fail_memory(error, "a remembered conversation");
    mr_file_touch(mr_disk_index_locate(&a->reading, MR_DISK_CACHE_ENTRIES, &entry->name).text);
    const uint32_t blobs = mr_entry_blobs(entry->file->count);
    moraine_status status = MORAINE_OK;
    *sound = true;
    for (uint32_t i = 1; i <= blobs && *sound && status == MORAINE_OK; i++) {
        const uint32_t blob = i % blobs; /* the pages, then the checkpoint */
        *sound = mr_disk_index_read_blob(&a->reading, entry, blob, buffer);
        if (*sound)
            status = blob ? backend->ops->page_load(backend, state, blob - 1, buffer, error)
                          : backend->ops->checkpoint_load(backend, state, buffer, error);
    }
    mr_pages_free(buffer, size);
    return status;
}
