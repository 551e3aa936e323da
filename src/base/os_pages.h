/* Large allocations: their page size, and whether they stay in RAM. os.h has the usual way to make one. */
#ifndef MR_BASE_OS_PAGES_H
#define MR_BASE_OS_PAGES_H

#include "base/os.h"

/* mr_pages_alloc in two steps, for memory that is first written long after it is allocated. The second, just
 * before that, asks for huge pages if they can be had without waiting for the kernel to compact RAM. */
void *mr_pages_map(size_t bytes);
void mr_pages_ask_huge(void *pages, size_t bytes);
/* Keeps the kernel from later merging small pages into huge ones, which moves them. */
void mr_pages_keep_size(void *pages, size_t bytes);

/* Whether the system takes pages from a process's working set although the process keeps using them. */
extern const bool mr_pages_get_trimmed;
/* Keeps pages in RAM from their first use on. Fails beyond the process's limit. Unlock before freeing. */
bool mr_pages_lock(void *pages, size_t bytes);
void mr_pages_unlock(void *pages, size_t bytes);

/* Keeps the process from ever allocating at these addresses, which are multiples of 64 KiB. Fails if it
 * already has. */
bool mr_addresses_reserve(uint64_t address, size_t bytes);

/* On Linux, makes later calls look for /proc and /sys in `folder`, which must outlive them. */
void mr_pages_set_root(const char *folder);

#endif
