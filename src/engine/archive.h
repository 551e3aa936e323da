/* The conversation cache on disk, as the engine's thread sees it. A thread of its own does the writing, and
 * another hashes the model's files if they are new. */
#ifndef MR_ENGINE_ARCHIVE_H
#define MR_ENGINE_ARCHIVE_H

#include "engine/shelf.h"

typedef struct mr_archive mr_archive;

/* Opens the folder that `options` name, for an engine that has its back end. The engine's `notice` is called
 * only inside the calls below. */
moraine_status mr_archive_open(moraine_engine *engine, const moraine_options *options, mr_archive **archive,
                               moraine_error *error);
/* Every snapshot must have been collected. */
void mr_archive_close(mr_archive *archive);

/* As mr_snapshots_find. The entry is valid until the next search. */
mr_entry *mr_archive_find(mr_archive *archive, const mr_lookup *lookup, uint32_t limit, uint32_t *known);
/* Loads `entry` into `state`, which has room for it. Unless `*sound` is set, the entry was damaged and is
 * dropped. Only the back end and memory can fail. */
moraine_status mr_archive_read(mr_archive *archive, mr_entry *entry, mr_backend *backend, mr_state *state,
                               bool *sound, moraine_error *error);
/* Removes all entries that the lookup starts with. */
void mr_archive_forget(mr_archive *archive, const mr_lookup *lookup);

/* Queues a snapshot that is held and has all its pages in RAM. False if it is not taken. */
bool mr_archive_write(mr_archive *archive, mr_snapshot *snapshot);
/* A snapshot that the writer is done with, or NULL. */
mr_snapshot *mr_archive_collect(mr_archive *archive);
/* Until the queue is empty. What another process keeps locked for 3 s is not written. */
void mr_archive_wait(mr_archive *archive);
uint64_t mr_archive_bytes(mr_archive *archive);

#endif
