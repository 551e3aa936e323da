/* Adding to the files of the prefix cache on disk, within their cap. */
#ifndef MR_PREFIX_CACHE_DISK_WRITE_H
#define MR_PREFIX_CACHE_DISK_WRITE_H

#include "prefix_cache/disk_read.h"

/* Adds `snapshot`, whose pages are in RAM, after removing what it supersedes and what is least recently used
 * beyond `cap` bytes. Without a snapshot it only removes. Sets `*bytes` to what the files then take. The
 * caller holds the lock. */
moraine_status mr_disk_index_write(mr_disk_index *index, const mr_snapshot *snapshot, mr_purpose purpose,
                                   uint64_t cap, uint64_t *bytes, moraine_error *error);

#endif
