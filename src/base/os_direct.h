/* The operating system: reading past its page cache, and asking what that holds. */
#ifndef MR_BASE_OS_DIRECT_H
#define MR_BASE_OS_DIRECT_H

#include "base/os.h"

enum { MR_DIRECT_BLOCK = 4096 }; /* a multiple of every disk's sector */

typedef struct mr_direct mr_direct;

/* A second way into `file`. NULL if its file system has no direct I/O, or is RAM. */
mr_direct *mr_direct_open(const mr_file *file);
void mr_direct_close(mr_direct *direct);
/* The offset, the size and the destination are multiples of MR_DIRECT_BLOCK. Returns the bytes read, which
 * are fewer at the file's end and after a failure. Safe from several threads. */
size_t mr_direct_read(const mr_direct *direct, uint64_t offset, size_t bytes, void *destination);

/* Whether the byte that is mapped at `source` is in RAM, as far as the system says. */
bool mr_file_is_cached(const mr_file *file, const uint8_t *source);

#endif
