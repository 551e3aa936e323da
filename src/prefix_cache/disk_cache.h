/* The prefix cache's tier on disk (--cache-dir), which keeps snapshots across restarts and shares them
 * between processes. These calls are for the engine's thread. A background thread does the writing, and
 * another hashes the model's files if they are new. disk_read.h describes the files. */
#ifndef MR_PREFIX_CACHE_DISK_CACHE_H
#define MR_PREFIX_CACHE_DISK_CACHE_H

#include "model/weight_files.h"
#include "prefix_cache/disk_read.h"

typedef struct mr_disk_cache mr_disk_cache;

/* Lists the entries that an earlier release saved for these weights under another id. The cache frees
 * `found->names`, after a failure too. */
typedef moraine_status mr_migration_finder(void *context, const mr_disk_index *index,
                                           const moraine_options *options, mr_entry_names *found,
                                           moraine_error *error);

/* Whose states the cache holds. `files` and `callbacks` must outlive it. */
typedef struct mr_disk_cache_config {
    const mr_weight_files *files;
    uint64_t variant; /* as mr_model_variant */
    mr_saved_format format;
    mr_boundary_tokens boundaries;
    const moraine_options *callbacks;   /* whose `notice` is called only inside the calls below */
    mr_migration_finder *find_migrated; /* called once, while opening */
    void *context;
} mr_disk_cache_config;

/* Opens the folder that `options` name. */
moraine_status mr_disk_cache_open(const mr_disk_cache_config *config, const moraine_options *options,
                                  mr_disk_cache **cache, moraine_error *error);
/* Every snapshot must have been collected. */
void mr_disk_cache_close(mr_disk_cache *cache);

/* As mr_snapshots_find. The entry is valid until the next search. */
mr_disk_entry *mr_disk_cache_find(mr_disk_cache *cache, const mr_prefix_query *query, uint32_t limit,
                                  uint32_t *known);
/* Loads the entry's pages from `first` to before `end` into `state`, which has room for them, and with the
 * last page the checkpoint. Unless `*intact` is set, the entry was damaged and is dropped. Only the back end
 * and memory can fail. */
moraine_status mr_disk_cache_read(mr_disk_cache *cache, mr_disk_entry *entry, uint32_t first, uint32_t end,
                                  mr_backend *backend, mr_state *state, bool *intact, moraine_error *error);
/* Removes every entry that is a prefix of the query. */
void mr_disk_cache_drop_prefixes(mr_disk_cache *cache, const mr_prefix_query *query);

/* Queues a snapshot that is held and has all its pages in RAM. False if it is not taken. */
bool mr_disk_cache_write(mr_disk_cache *cache, mr_snapshot *snapshot);
/* A snapshot that the writer is done with, or NULL. */
mr_snapshot *mr_disk_cache_collect(mr_disk_cache *cache);
/* Waits until the queue is empty. If another process keeps the folder locked for 3 s, the writes are given
 * up. */
void mr_disk_cache_wait(mr_disk_cache *cache);
uint64_t mr_disk_cache_bytes(mr_disk_cache *cache);

#endif
