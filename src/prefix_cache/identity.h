/* Which weights an entry of the disk cache belongs to: a hash of every byte of the files, and of the control
 * vectors.
 *
 * Hashing a real model takes a minute, so a file's hash is recorded against its version (inode, size and
 * times), and until it is known the versions stand in for the bytes. */
#ifndef MR_PREFIX_CACHE_IDENTITY_H
#define MR_PREFIX_CACHE_IDENTITY_H

#include "model/weight_files.h"
#include "prefix_cache/disk_read.h"

#include <stdatomic.h>

/* Holds for these very files, until anything is done to one of them. */
mr_weights_id mr_identity_by_version(const mr_weight_files *files, uint64_t variant);
/* Holds for any copy of them. The files' hashes are recorded in `folder`, unfinished ones too. Returns false
 * if more than `most_bytes` are left to hash, if a file cannot be read or has changed, or once `*stop` is
 * set. */
bool mr_identity_by_content(const mr_weight_files *files, uint64_t variant, const char *folder,
                            uint64_t most_bytes, const atomic_bool *stop, mr_weights_id *id);

#endif
