#include "engine/archive.h"

#include "base/callbacks.h"
#include "base/os_shared.h"
#include "base/path.h"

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

typedef struct order {
    mr_snapshot *snapshot; /* NULL only tidies the folder */
    mr_purpose purpose;    /* the snapshot's own may change meanwhile */
} order;

struct mr_archive {
    char folder[LONGEST_FOLDER];
    uint64_t cap;
    mr_shelf reading, writing; /* the engine's view and the writer's */
    bool failure_told;
    pthread_t writer;
    _Atomic uint64_t bytes;

    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t changed;
    order orders[QUEUE];
    uint64_t queued, written, collected;
    bool closing;
    moraine_error failure; /* the first */
};

/* ---- The writer ---- */

/* A disk that is slower than the conversation gets only its latest turns. */
static bool is_superseded(const mr_archive *a, order next) {
    if (!next.snapshot || next.purpose == MR_FOR_SHARING)
        return false;
    const mr_snapshot *own = next.snapshot;
    uint32_t longer = 0;
    for (uint64_t i = a->written + 1; i < a->queued; i++) {
        const mr_snapshot *other = a->orders[i % QUEUE].snapshot;
        longer += mr_common_prefix(own->tokens, own->count, other->tokens, other->count) == own->count;
    }
    return longer >= SUPERSEDED_BY;
}

static void *write_orders(void *user) {
    mr_archive *a = user;
    pthread_mutex_lock(&a->mutex);
    while (!a->closing) {
        if (a->written == a->queued) {
            pthread_cond_wait(&a->changed, &a->mutex);
            continue;
        }
        const order next = a->orders[a->written % QUEUE];
        if (!is_superseded(a, next)) {
            pthread_mutex_unlock(&a->mutex);
            moraine_error error;
            uint64_t bytes = 0;
            moraine_status status =
                mr_shelf_write(&a->writing, next.snapshot, next.purpose, a->cap, &bytes, &error);
            pthread_mutex_lock(&a->mutex);
            if (status == MORAINE_OK)
                a->bytes = bytes;
            else if (a->failure.status == MORAINE_OK)
                a->failure = error;
        }
        a->written++;
        pthread_cond_broadcast(&a->changed);
    }
    pthread_mutex_unlock(&a->mutex);
    return NULL;
}

bool mr_archive_write(mr_archive *a, mr_snapshot *snapshot) {
    pthread_mutex_lock(&a->mutex);
    const bool has_room = a->queued - a->collected < QUEUE;
    if (has_room)
        a->orders[a->queued++ % QUEUE] = (order){snapshot, snapshot->purpose};
    pthread_cond_broadcast(&a->changed);
    pthread_mutex_unlock(&a->mutex);
    return has_room;
}

mr_snapshot *mr_archive_collect(mr_archive *a) {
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

void mr_archive_wait(mr_archive *a) {
    pthread_mutex_lock(&a->mutex);
    while (a->written < a->queued)
        pthread_cond_wait(&a->changed, &a->mutex);
    pthread_mutex_unlock(&a->mutex);
}

uint64_t mr_archive_bytes(mr_archive *a) {
    return a->bytes;
}

/* ---- Opening and closing ---- */

static void free_archive(mr_archive *a) {
    mr_shelf_clear(&a->reading);
    mr_shelf_clear(&a->writing);
    pthread_cond_destroy(&a->changed);
    pthread_mutex_destroy(&a->mutex);
    free(a);
}

static moraine_status start(mr_archive *a, const char *directory, moraine_error *error) {
    if (snprintf(a->folder, sizeof a->folder, "%s/conversations-%d", directory, MR_SHELF_VERSION) >=
        LONGEST_FOLDER)
        return mr_fail(error, MORAINE_ERROR_IO, "--cache-dir is too long: %.200s...", directory);
    MR_TRY(mr_folder_create_private(a->folder, error));
    MR_TRY(mr_folder_create_private(mr_shelf_locate(&a->reading, MR_SHELF_ENTRIES, NULL).text, error));
    MR_TRY(mr_folder_create_private(mr_shelf_locate(&a->reading, MR_SHELF_BLOBS, NULL).text, error));
    MR_TRY(mr_shelf_refresh(&a->reading, error));
    a->queued =
        1; /* an order without a snapshot: the cap may be new, and the last run may have been killed */
    if (pthread_create(&a->writer, NULL, write_orders, a) != 0)
        return mr_fail_memory(error, "the thread that saves conversations");
    return MORAINE_OK;
}

moraine_status mr_archive_open(const char *directory, mr_identity identity, uint64_t cap,
                               const moraine_options *callbacks, mr_archive **archive, moraine_error *error) {
    mr_archive *a = calloc(1, sizeof *a);
    if (!a)
        return mr_fail_memory(error, "the conversation cache");
    a->cap = cap;
    a->reading = a->writing = (mr_shelf){.folder = a->folder, .identity = identity};
    a->reading.callbacks = callbacks;
    pthread_mutex_init(&a->mutex, NULL);
    pthread_cond_init(&a->changed, NULL);
    moraine_status status = start(a, directory, error);
    if (status == MORAINE_OK)
        *archive = a;
    else
        free_archive(a);
    return status;
}

void mr_archive_close(mr_archive *a) {
    pthread_mutex_lock(&a->mutex);
    a->closing = true;
    pthread_cond_broadcast(&a->changed);
    pthread_mutex_unlock(&a->mutex);
    pthread_join(a->writer, NULL);
    free_archive(a);
}

/* ---- Reading ---- */

static mr_entry *find_longest(const mr_shelf *shelf, const moraine_token *tokens, uint32_t count,
                              uint32_t *known) {
    mr_entry *best = NULL;
    for (mr_entry *entry = shelf->entries; entry; entry = entry->next) {
        uint32_t common = mr_shelf_shared(shelf, entry, tokens, count);
        *known = MR_MAX(*known, common);
        if (common && common == entry->file->count && (!best || common > best->file->count))
            best = entry;
    }
    return best;
}

/* A folder that cannot be listed is an empty one here; the writer reports it. */
mr_entry *mr_archive_find(mr_archive *a, const moraine_token *tokens, uint32_t count, uint32_t *known) {
    mr_shelf_refresh(&a->reading, NULL);
    return find_longest(&a->reading, tokens, count, known);
}

void mr_archive_forget(mr_archive *a, const moraine_token *tokens, uint32_t count) {
    uint32_t known = 0;
    mr_archive_wait(a);
    for (mr_entry *entry; (entry = mr_archive_find(a, tokens, count, &known));)
        mr_shelf_remove(&a->reading, entry);
}

moraine_status mr_archive_read(mr_archive *a, mr_entry *entry, mr_backend *backend, mr_state *state,
                               bool *sound, moraine_error *error) {
    const size_t size = MR_MAX(backend->saved.checkpoint_bytes, backend->saved.page_bytes);
    void *buffer = mr_pages_alloc(size);
    if (!buffer)
        return mr_fail_memory(error, "a remembered conversation");
    mr_file_touch(mr_shelf_locate(&a->reading, MR_SHELF_ENTRIES, &entry->name).text);
    const uint32_t blobs = mr_entry_blobs(entry->file->count);
    moraine_status status = MORAINE_OK;
    *sound = true;
    for (uint32_t i = 1; i <= blobs && *sound && status == MORAINE_OK; i++) {
        const uint32_t blob = i % blobs; /* the pages, then the checkpoint */
        *sound = mr_shelf_read_blob(&a->reading, entry, blob, buffer);
        if (*sound)
            status = blob ? backend->ops->page_load(backend, state, blob - 1, buffer, error)
                          : backend->ops->checkpoint_load(backend, state, buffer, error);
    }
    mr_pages_free(buffer, size);
    return status;
}
