/* The operating system: time, memory and files. */
#ifndef MR_BASE_OS_H
#define MR_BASE_OS_H

#include "base/error.h"

/* Monotonic. */
double mr_seconds(void);
/* The body of a spin loop. */
void mr_spin_pause(void);

/* Zeroed, aligned to 2 MiB and on huge pages if those are to be had. NULL on failure. */
void *mr_pages_alloc(size_t bytes);
void mr_pages_free(void *pages, size_t bytes);

/* What the system can say about which bytes of a file are in RAM. */
typedef enum mr_file_cache { MR_CACHE_UNKNOWN, MR_CACHE_ON_REQUEST, MR_CACHE_ALL } mr_file_cache;

/* Which file it is, and what shows that it was written to. */
typedef struct mr_file_version {
    uint64_t volume, index, size;
    int64_t modified, changed; /* mtime and ctime, in nanoseconds since 1970 */
    uint64_t links;
} mr_file_version;

/* A read-only file, mapped whole; or bytes of the program itself, when `descriptor` is -1. A descriptor
 * is a handle on Windows, where those fit 32 bits too. */
typedef struct mr_file {
    char *path;
    const uint8_t *data;
    uint64_t size;
    int descriptor;
    mr_file_cache cache;
    mr_file_version version; /* when it was opened */
    bool lost;               /* a page could not be read, and `data` is zeros now: see os_guard.h */
} mr_file;

moraine_status mr_file_open(mr_file *file, const char *path, moraine_error *error);
/* Makes a file of bytes that outlive it. */
moraine_status mr_file_wrap(mr_file *file, const char *name, const uint8_t *data, uint64_t size,
                            moraine_error *error);
/* Also takes a file that is all zeros or failed to open. */
void mr_file_close(mr_file *file);
/* Copies the bytes that are mapped at `source` without touching the mapping, so that a failing disk is an
 * error and not a signal. Safe from several threads. */
moraine_status mr_file_read(const mr_file *file, const uint8_t *source, size_t bytes, void *destination,
                            moraine_error *error);
/* As mr_file_read, but gives up unless the bytes are known to be in RAM. */
bool mr_file_try_read(const mr_file *file, const uint8_t *source, size_t bytes, void *destination);
/* A copy of `file` for one thread's many small reads. Threads that share a descriptor contend in the kernel,
 * so it has one of its own where the system allows. mr_file_return ends it. */
mr_file mr_file_borrow(const mr_file *file);
void mr_file_return(const mr_file *file, const mr_file *borrowed);
/* Asks the system to start reading, and returns at once. */
void mr_file_prefetch(const mr_file *file, const uint8_t *source, size_t bytes);

bool mr_is_folder(const char *path);
/* Calls `visit` with the name of each entry, in no order, and stops at its first failure. */
moraine_status mr_folder_list(const char *path,
                              moraine_status (*visit)(void *user, const char *name, moraine_error *error),
                              void *user, moraine_error *error);

#endif
