/* The operating system: files that are written in place, and their names. Every failure sets errno. */
#ifndef MR_BASE_OS_DISK_H
#define MR_BASE_OS_DISK_H

#include "base/os.h"
#include "base/path.h"

#include <stdint.h>

typedef enum mr_open_mode {
    MR_OPEN_READ,
    MR_OPEN_UPDATE, /* creates the file if need be, and refuses a symbolic link */
    MR_OPEN_LOCK,   /* creates the file if need be */
} mr_open_mode;

/* -1 on failure. An open file can still be renamed and removed. */
int mr_descriptor_open(const char *path, mr_open_mode mode);
void mr_descriptor_close(int descriptor);
/* These return how many bytes they moved, which may be fewer than `count`, or -1. */
int64_t mr_descriptor_read(int descriptor, uint64_t offset, void *bytes, size_t count);
int64_t mr_descriptor_write(int descriptor, uint64_t offset, const void *bytes, size_t count);
bool mr_descriptor_size(int descriptor, uint64_t *size);
bool mr_descriptor_version(int descriptor, mr_file_version *version);
bool mr_descriptor_empty(int descriptor);
/* Extends an empty file with zeros that take no space. */
bool mr_descriptor_make_sparse(int descriptor, uint64_t size);
/* Makes what was written survive a crash. */
bool mr_descriptor_sync(int descriptor);
/* Locks the file until it is closed. EWOULDBLOCK means that another has the lock. */
bool mr_descriptor_try_lock(int descriptor);
/* Whether this errno means that the disk takes no more. */
bool mr_disk_is_full(int failure);

typedef struct mr_path_facts {
    bool regular;
    uint64_t size, space;   /* its length, and what it takes of the disk */
    uint64_t volume, index; /* the same for all names of a file */
} mr_path_facts;

/* Follows links. */
bool mr_path_examine(const char *path, mr_path_facts *facts);
/* The absolute name of what is at `path`, without links. Empty on failure. */
mr_path mr_path_resolve(const char *path);
/* Replaces whatever is at `to`, in one step. */
bool mr_path_rename(const char *from, const char *to);
/* Gives the file at the absolute path `target` another name: a hard link, or else a symbolic one. */
bool mr_path_link(const char *target, const char *name);
/* Lets other users read a file that mr_file_replace wrote. */
void mr_path_share(const char *path);
/* What this user may still write to the disk of `folder`, which need not exist yet. UINT64_MAX if unknown. */
uint64_t mr_disk_free_bytes(const char *folder);

#endif
