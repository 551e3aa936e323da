/* Taking over the conversations that Moraine 0.1.0 saved.
 *
 * It named weights by samples of them and by the files' mtimes, which two models can have in common. So that
 * name only makes an entry a candidate, and the model then has to reproduce the entry's first K/V. */
#ifndef MR_ENGINE_MIGRATION_H
#define MR_ENGINE_MIGRATION_H

#include "prefix_cache/disk_read.h"

/* Lists the entries of `shelf` that are such, and the engine's. The caller frees `found->names`, after a
 * failure too. */
moraine_status mr_migration_find(moraine_engine *engine, const mr_disk_index *shelf,
                                 const moraine_options *callbacks, mr_entry_names *found,
                                 moraine_error *error);

#endif
