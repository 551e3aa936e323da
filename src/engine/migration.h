/* Migrating the disk cache's entries that Moraine 0.1.0 saved.
 *
 * It identified weights by samples of them and by the files' mtimes, which two models can have in common. So
 * that id only makes an entry a candidate, and the model then has to reproduce the entry's first KV page. */
#ifndef MR_ENGINE_MIGRATION_H
#define MR_ENGINE_MIGRATION_H

#include "prefix_cache/disk_cache.h"

/* Its context is the engine, which has its back end. */
mr_migration_finder mr_migration_find;

#endif
