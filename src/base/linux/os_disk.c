/* File descriptors and paths on Linux. */
#include "base/os_disk.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

int mr_descriptor_open(const char *path, mr_open_mode mode) {
    static const int flags[] = {[MR_OPEN_READ] = O_RDONLY,
                                [MR_OPEN_UPDATE] = O_RDWR | O_CREAT | O_NOFOLLOW,
                                [MR_OPEN_LOCK] = O_RDWR | O_CREAT};
    return open(path, flags[mode] | O_CLOEXEC, 0666);
}

void mr_descriptor_close(int descriptor) {
    close(descriptor);
}

int64_t mr_descriptor_read(int descriptor, uint64_t offset, void *bytes, size_t count) {
    return TEMP_FAILURE_RETRY(pread(descriptor, bytes, count, (off_t)offset));
}

int64_t mr_descriptor_write(int descriptor, uint64_t offset, const void *bytes, size_t count) {
    return TEMP_FAILURE_RETRY(pwrite(descriptor, bytes, count, (off_t)offset));
}

bool mr_descriptor_size(int descriptor, uint64_t *size) {
    struct stat status;
    if (fstat(descriptor, &status) != 0)
        return false;
    *size = (uint64_t)status.st_size;
    return true;
}

static int64_t nanoseconds(struct timespec time) {
    return (int64_t)((uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec);
}

bool mr_descriptor_version(int descriptor, mr_file_version *version) {
    struct stat status;
    if (fstat(descriptor, &status) != 0)
        return false;
    *version = (mr_file_version){.volume = status.st_dev,
                                 .index = status.st_ino,
                                 .size = (uint64_t)status.st_size,
                                 .modified = nanoseconds(status.st_mtim),
                                 .changed = nanoseconds(status.st_ctim),
                                 .links = status.st_nlink};
    return true;
}

bool mr_descriptor_empty(int descriptor) {
    return ftruncate(descriptor, 0) == 0;
}

bool mr_descriptor_make_sparse(int descriptor, uint64_t size) {
    return ftruncate(descriptor, (off_t)size) == 0;
}

bool mr_descriptor_sync(int descriptor) {
    return fdatasync(descriptor) == 0;
}

bool mr_descriptor_try_lock(int descriptor) {
    return TEMP_FAILURE_RETRY(flock(descriptor, LOCK_EX | LOCK_NB)) == 0;
}

bool mr_disk_is_full(int failure) {
    return failure == ENOSPC || failure == EDQUOT || failure == EFBIG;
}

bool mr_path_examine(const char *path, mr_path_facts *facts) {
    struct stat status;
    if (stat(path, &status) != 0)
        return false;
    *facts = (mr_path_facts){.regular = S_ISREG(status.st_mode),
                             .size = (uint64_t)status.st_size,
                             .space = (uint64_t)status.st_blocks * 512,
                             .volume = status.st_dev,
                             .index = status.st_ino};
    return true;
}

mr_path mr_path_resolve(const char *path) {
    char resolved[PATH_MAX];
    return mr_path_of("%s", realpath(path, resolved) ? resolved : "");
}

bool mr_path_rename(const char *from, const char *to) {
    return rename(from, to) == 0;
}

bool mr_path_link(const char *target, const char *name) {
    return link(target, name) == 0 || symlink(target, name) == 0;
}

void mr_path_share(const char *path) {
    chmod(path, 0644);
}

uint64_t mr_disk_free_bytes(const char *folder) {
    mr_path path = mr_path_of("%s%s", folder[0] == '/' ? "/" : "./", folder);
    struct statvfs disk;
    while (statvfs(path.text, &disk) != 0) {
        char *slash = strrchr(path.text, '/');
        if (errno != ENOENT || !slash)
            return UINT64_MAX;
        *slash = '\0';
    }
    return disk.f_blocks ? (uint64_t)disk.f_bavail * disk.f_frsize : UINT64_MAX;
}
