/* The disk cache's queue of writes, its two background threads, and loading an entry into a state. */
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

typedef struct write_request {
    mr_snapshot *snapshot; /* NULL only prunes the folder */
    mr_purpose purpose;    /* the snapshot's own may change meanwhile */
    bool cancelled;
} write_request;

struct mr_disk_cache {
    char folder[LONGEST_FOLDER];
    uint64_t cap;
    const mr_weight_files *files;
    uint64_t variant;
    mr_disk_index reading, writing; /* the engine's index and the writer's */
    bool failure_reported;
    pthread_t writer, hasher;
    bool has_hasher;
    _Atomic uint64_t bytes;
    atomic_bool closing;

    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t changed;
    write_request queue[QUEUE];
    uint64_t queued, written, collected;
    mr_weights_id weights;
    bool awaited, holds_lock;
    double refused_since, refused_at; /* the first and the latest of a run of failures to get the lock */
    moraine_error failure;            /* the first */
};

/* ---- The writer ---- */

/* A disk that is slower than the conversation gets only its latest turns. */
static bool is_superseded(const mr_disk_cache *c, write_request next) {
    if (!next.snapshot || next.purpose != MR_FOR_NEXT_TURN)
        return false;
    const mr_snapshot *own = next.snapshot;
    uint32_t longer = 0;
    for (uint64_t i = c->written + 1; i < c->queued; i++) {
        const mr_snapshot *other = c->queue[i % QUEUE].snapshot;
        longer += other && mr_digest_equal(own->salt, other->salt) &&
                  mr_common_prefix(own->tokens, own->count, other->tokens, other->count) == own->count;
    }
    return longer >= SUPERSEDED_BY;
}

/* Called with the mutex held. The timeout carries over from one request to the next, so that a whole queue
 * waits no longer than one request. */
static moraine_status take_lock(mr_disk_cache *c, const write_request *next, int *lock,
                                moraine_error *error) {
    const mr_disk_path path = mr_disk_index_locate(&c->writing, "lock", NULL);
    for (;;) {
        pthread_mutex_unlock(&c->mutex);
        const moraine_status status = mr_lock_take(path.text, 0, lock, error);
        pthread_mutex_lock(&c->mutex);
        const double now = mr_seconds();
        if (now - c->refused_at > AWAITED_LOCK_SECONDS)
            c->refused_since = now;
        c->refused_at = status == MORAINE_OK ? 0 : now;
        if (status == MORAINE_OK || next->cancelled || c->closing ||
            now - c->refused_since > (c->awaited ? AWAITED_LOCK_SECONDS : LOCK_SECONDS))
            return status;
        mr_cond_wait_for(&c->changed, &c->mutex, 0.01);
    }
}

/* Called with the mutex held. */
static moraine_status perform(mr_disk_cache *c, const write_request *next, moraine_error *error) {
    int lock;
    MR_TRY(take_lock(c, next, &lock, error));
    const bool wanted = !next->cancelled;
    c->writing.weights = c->weights;
    c->holds_lock = true;
    pthread_mutex_unlock(&c->mutex);
    moraine_status status = MORAINE_OK;
    uint64_t bytes = c->bytes;
    if (wanted && mr_weight_files_check(c->files, NULL) == MORAINE_OK)
        status = mr_disk_index_write(&c->writing, next->snapshot, next->purpose, c->cap, &bytes, error);
    if (status == MORAINE_OK)
        c->bytes = bytes;
    mr_lock_release(lock);
    pthread_mutex_lock(&c->mutex);
    c->holds_lock = false;
    return status;
}

static void *run_writer(void *user) {
    mr_disk_cache *c = user;
    pthread_mutex_lock(&c->mutex);
    while (!c->closing) {
        if (c->written == c->queued) {
            pthread_cond_wait(&c->changed, &c->mutex);
            continue;
        }
        const write_request *next = &c->queue[c->written % QUEUE];
        moraine_error error;
        if (!is_superseded(c, *next) && perform(c, next, &error) != MORAINE_OK && !next->cancelled &&
            c->failure.status == MORAINE_OK)
            c->failure = error;
        c->written++;
        pthread_cond_broadcast(&c->changed);
    }
    pthread_mutex_unlock(&c->mutex);
    return NULL;
}

static bool enqueue(mr_disk_cache *c, write_request next) {
    pthread_mutex_lock(&c->mutex);
    const bool has_room = c->queued - c->collected < QUEUE;
    if (has_room)
        c->queue[c->queued++ % QUEUE] = next;
    pthread_cond_broadcast(&c->changed);
    pthread_mutex_unlock(&c->mutex);
    return has_room;
}

bool mr_disk_cache_write(mr_disk_cache *c, mr_snapshot *snapshot) {
    return enqueue(c, (write_request){.snapshot = snapshot,
                                      .purpose = snapshot->unaligned ? MR_FOR_EDITS : snapshot->purpose});
}

mr_snapshot *mr_disk_cache_collect(mr_disk_cache *c) {
    mr_snapshot *done = NULL;
    pthread_mutex_lock(&c->mutex);
    while (!done && c->collected < c->written)
        done = c->queue[c->collected++ % QUEUE].snapshot;
    const bool failed = c->failure.status != MORAINE_OK;
    pthread_mutex_unlock(&c->mutex);
    if (failed && !c->failure_reported)
        mr_notice(c->reading.callbacks, "not every conversation will survive a restart: %s",
                  c->failure.message);
    c->failure_reported = failed;
    return done;
}

void mr_disk_cache_wait(mr_disk_cache *c) {
    pthread_mutex_lock(&c->mutex);
    c->awaited = true;
    while (c->written < c->queued)
        pthread_cond_wait(&c->changed, &c->mutex);
    c->awaited = false;
    pthread_mutex_unlock(&c->mutex);
}

uint64_t mr_disk_cache_bytes(mr_disk_cache *c) {
    return c->bytes;
}

/* ---- The hasher ---- */

static bool hash_weights(mr_disk_cache *c, uint64_t most_bytes, mr_weights_id *id) {
    return mr_identity_by_content(c->files, c->variant,
                                  mr_disk_index_locate(&c->reading, MR_DISK_CACHE_HASHES, NULL).text,
                                  most_bytes, &c->closing, id);
}

static void *hash_in_background(void *user) {
    mr_disk_cache *c = user;
    mr_weights_id id;
    if (!hash_weights(c, UINT64_MAX, &id))
        return NULL;
    pthread_mutex_lock(&c->mutex);
    c->weights = id;
    pthread_mutex_unlock(&c->mutex);
    enqueue(c, (write_request){0}); /* which relabels what was written meanwhile */
    return NULL;
}

/* ---- Opening and closing ---- */

static void free_cache(mr_disk_cache *c) {
    mr_disk_index_clear(&c->reading);
    mr_disk_index_clear(&c->writing);
    free(c->reading.migrated.names);
    pthread_cond_destroy(&c->changed);
    pthread_mutex_destroy(&c->mutex);
    free(c);
}

static moraine_status start(mr_disk_cache *c, const mr_disk_cache_config *config,
                            const moraine_options *options, moraine_error *error) {
    const char *directory = options->cache_directory;
    if (snprintf(c->folder, sizeof c->folder, "%s/conversations-%d", directory, MR_DISK_CACHE_VERSION) >=
        LONGEST_FOLDER)
        return mr_fail(error, MORAINE_ERROR_IO, "--cache-dir is too long: %.200s...", directory);
    MR_TRY(mr_folder_create_private(c->folder, error));
    MR_TRY(
        mr_folder_create_private(mr_disk_index_locate(&c->reading, MR_DISK_CACHE_ENTRIES, NULL).text, error));
    MR_TRY(
        mr_folder_create_private(mr_disk_index_locate(&c->reading, MR_DISK_CACHE_BLOBS, NULL).text, error));
    MR_TRY(
        mr_folder_create_private(mr_disk_index_locate(&c->reading, MR_DISK_CACHE_HASHES, NULL).text, error));
    MR_TRY(mr_disk_index_refresh(&c->reading, error));
    MR_TRY(config->find_migrated(config->context, &c->reading, options, &c->reading.migrated, error));
    c->writing.migrated = c->reading.migrated;
    const bool hashed = hash_weights(c, HASHED_AT_ONCE, &c->weights);
    enqueue(c, (write_request){0}); /* the cap may be new, and the last run may have been killed */
    if (pthread_create(&c->writer, NULL, run_writer, c) != 0)
        return mr_fail_memory(error, "the thread that saves conversations");
    /* Without this thread, conversations are only tied to these files rather than to their bytes. */
    c->has_hasher = !hashed && pthread_create(&c->hasher, NULL, hash_in_background, c) == 0;
    return MORAINE_OK;
}

moraine_status mr_disk_cache_open(const mr_disk_cache_config *config, const moraine_options *options,
                                  mr_disk_cache **cache, moraine_error *error) {
    mr_disk_cache *c = calloc(1, sizeof *c);
    if (!c)
        return mr_fail_memory(error, "the prefix cache");
    c->cap = options->cache_disk ? options->cache_disk : DEFAULT_CAP;
    c->files = config->files;
    c->variant = config->variant;
    c->weights = mr_identity_by_version(c->files, c->variant);
    c->reading = c->writing = (mr_disk_index){.folder = c->folder,
                                              .form = config->format,
                                              .boundaries = config->boundaries,
                                              .provisional = c->weights};
    c->reading.callbacks = config->callbacks;
    pthread_mutex_init(&c->mutex, NULL);
    mr_cond_init(&c->changed);
    moraine_status status = start(c, config, options, error);
    if (status == MORAINE_OK)
        *cache = c;
    else
        free_cache(c);
    return status;
}

void mr_disk_cache_close(mr_disk_cache *c) {
    pthread_mutex_lock(&c->mutex);
    c->closing = true;
    pthread_cond_broadcast(&c->changed);
    pthread_mutex_unlock(&c->mutex);
    pthread_join(c->writer, NULL);
    if (c->has_hasher)
        pthread_join(c->hasher, NULL);
    free_cache(c);
}

/* ---- Reading ---- */

static mr_disk_entry *find_longest(const mr_disk_index *index, const mr_prefix_query *query, uint32_t limit,
                                   uint32_t *known) {
    mr_disk_entry *best = NULL;
    for (mr_disk_entry *entry = index->entries; entry; entry = entry->next) {
        uint32_t common = mr_disk_index_common_prefix(index, entry, query->tokens, limit);
        *known = MR_MAX(*known, common);
        if (common && common == entry->file->count && (!best || common > best->file->count) &&
            mr_query_accepts(query, common, mr_entry_is_unaligned(entry->file)))
            best = entry;
    }
    return best;
}

/* A folder that cannot be listed is an empty one here; the writer reports it. */
mr_disk_entry *mr_disk_cache_find(mr_disk_cache *c, const mr_prefix_query *query, uint32_t limit,
                                  uint32_t *known) {
    c->reading.salt = query->salt;
    mr_disk_index_refresh(&c->reading, NULL);
    pthread_mutex_lock(&c->mutex);
    c->reading.weights = c->weights;
    pthread_mutex_unlock(&c->mutex);
    return find_longest(&c->reading, query, limit, known);
}

void mr_disk_cache_drop_prefixes(mr_disk_cache *c, const mr_prefix_query *query) {
    pthread_mutex_lock(&c->mutex);
    for (uint64_t i = c->written; i < c->queued; i++) {
        write_request *request = &c->queue[i % QUEUE];
        const mr_snapshot *s = request->snapshot;
        request->cancelled |= s && mr_digest_equal(s->salt, query->salt) &&
                              mr_common_prefix(s->tokens, s->count, query->tokens, query->count) == s->count;
    }
    for (const uint64_t begun = c->written; c->holds_lock && c->written == begun;)
        pthread_cond_wait(&c->changed, &c->mutex);
    pthread_mutex_unlock(&c->mutex);
    uint32_t known = 0;
    for (mr_disk_entry *entry; (entry = mr_disk_cache_find(c, query, query->count, &known));)
        mr_disk_index_remove(&c->reading, entry);
}

moraine_status mr_disk_cache_read(mr_disk_cache *c, mr_disk_entry *entry, uint32_t first, uint32_t end,
                                  mr_backend *backend, mr_state *state, bool *intact, moraine_error *error) {
    const uint32_t blobs = mr_entry_blobs(entry->file->count);
    const bool is_last = end + 1 == blobs;
    const size_t size = MR_MAX(is_last ? backend->saved.checkpoint_bytes : 0, backend->saved.page_bytes);
    void *buffer = mr_pages_alloc(size);
    if (!buffer)
        return mr_fail_memory(error, "an entry of the prefix cache");
    mr_file_touch(mr_disk_index_locate(&c->reading, MR_DISK_CACHE_ENTRIES, &entry->name).text);
    moraine_status status = MORAINE_OK;
    *intact = true;
    for (uint32_t i = first + 1; i <= end + is_last && *intact && status == MORAINE_OK; i++) {
        const uint32_t blob = i % blobs; /* the pages, then the checkpoint */
        *intact = mr_disk_index_read_blob(&c->reading, entry, blob, buffer);
        if (*intact)
            status = blob ? backend->ops->page_load(backend, state, blob - 1, buffer, error)
                          : backend->ops->checkpoint_load(backend, state, buffer, error);
    }
    mr_pages_free(buffer, size);
    return status;
}
