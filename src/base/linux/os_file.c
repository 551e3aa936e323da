/* Files and folders on Linux. */
#include "base/os.h"

#include "base/os_disk.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <unistd.h>

static ssize_t read_without_waiting(int descriptor, off_t offset, size_t bytes, void *destination) {
    struct iovec part = {.iov_base = destination, .iov_len = bytes};
    return preadv2(descriptor, &part, 1, offset, RWF_NOWAIT);
}

static mr_file_cache probe_cache(int descriptor) {
    struct statfs system;
    if (fstatfs(descriptor, &system) == 0 && system.f_type == TMPFS_MAGIC)
        return MR_CACHE_ALL;
    uint8_t byte;
    bool answers = read_without_waiting(descriptor, 0, 1, &byte) >= 0 || errno == EAGAIN;
    return answers ? MR_CACHE_ON_REQUEST : MR_CACHE_UNKNOWN;
}

/* A shortage says nothing against the file. */
static moraine_status status_of(int failure) {
    return failure == ENOMEM || failure == EMFILE || failure == ENFILE ? MORAINE_ERROR_MEMORY
                                                                       : MORAINE_ERROR_IO;
}

static moraine_status map_file(mr_file *file, moraine_error *error) {
    /* O_NONBLOCK, which regular files ignore, keeps a named pipe from blocking the open. */
    file->descriptor = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat status;
    if (file->descriptor < 0 || !mr_descriptor_version(file->descriptor, &file->version) ||
        fstat(file->descriptor, &status) != 0) {
        const int failure = errno;
        return mr_fail(error, status_of(failure), "cannot open %s: %s", file->path, strerror(failure));
    }
    if (!S_ISREG(status.st_mode))
        return mr_fail(error, MORAINE_ERROR_IO, "cannot open %s: it is not a regular file", file->path);
    if (status.st_size == 0)
        return MORAINE_OK;
    void *data = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_SHARED, file->descriptor, 0);
    if (data == MAP_FAILED) {
        const int failure = errno;
        return mr_fail(error, status_of(failure), "cannot map the %" PRId64 " bytes of %s: %s",
                       (int64_t)status.st_size, file->path, strerror(failure));
    }
    file->data = data;
    file->size = (uint64_t)status.st_size;
    file->cache = probe_cache(file->descriptor);
    return MORAINE_OK;
}

moraine_status mr_file_wrap(mr_file *file, const char *name, const uint8_t *data, uint64_t size,
                            moraine_error *error) {
    *file = (mr_file){.path = strdup(name), .data = data, .size = size, .descriptor = -1};
    file->cache = MR_CACHE_ALL;
    return file->path ? MORAINE_OK : mr_fail_memory(error, "a file's name");
}

moraine_status mr_file_open(mr_file *file, const char *path, moraine_error *error) {
    MR_TRY(mr_file_wrap(file, path, NULL, 0, error));
    moraine_status status = map_file(file, error);
    if (status != MORAINE_OK)
        mr_file_close(file);
    return status;
}

void mr_file_close(mr_file *file) {
    if (file->path && file->descriptor >= 0) {
        if (file->data)
            munmap((void *)file->data, file->size);
        close(file->descriptor);
    }
    free(file->path);
    *file = (mr_file){.descriptor = -1};
}

moraine_status mr_file_read(const mr_file *file, const uint8_t *source, size_t bytes, void *destination,
                            moraine_error *error) {
    if (file->descriptor < 0) {
        memcpy(destination, source, bytes);
        return MORAINE_OK;
    }
    int64_t offset = source - file->data;
    for (size_t done = 0; done < bytes;) {
        ssize_t got =
            pread(file->descriptor, (uint8_t *)destination + done, bytes - done, offset + (int64_t)done);
        if (got > 0)
            done += (size_t)got;
        else if (got == 0 || errno != EINTR)
            return mr_fail(error, MORAINE_ERROR_IO, "cannot read %zu bytes at offset %" PRId64 " of %s: %s",
                           bytes, offset, file->path,
                           got == 0 ? "the file has shrunk since it was opened" : strerror(errno));
    }
    return MORAINE_OK;
}

bool mr_file_try_read(const mr_file *file, const uint8_t *source, size_t bytes, void *destination) {
    if (file->cache == MR_CACHE_ALL)
        return mr_file_read(file, source, bytes, destination, NULL) == MORAINE_OK;
    return file->cache == MR_CACHE_ON_REQUEST &&
           read_without_waiting(file->descriptor, source - file->data, bytes, destination) == (ssize_t)bytes;
}

/* The link in /proc leads to the same file even if its name has gone to another. */
mr_file mr_file_borrow(const mr_file *file) {
    mr_file borrowed = {.path = file->path,
                        .data = file->data,
                        .size = file->size,
                        .descriptor = file->descriptor,
                        .cache = file->cache};
    if (file->descriptor < 0)
        return borrowed;
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", file->descriptor);
    const int own = open(link, O_RDONLY | O_CLOEXEC);
    if (own >= 0)
        borrowed.descriptor = own;
    return borrowed;
}

void mr_file_return(const mr_file *file, const mr_file *borrowed) {
    if (borrowed->descriptor != file->descriptor)
        close(borrowed->descriptor);
}

void mr_file_prefetch(const mr_file *file, const uint8_t *source, size_t bytes) {
    if (file->cache != MR_CACHE_ALL && bytes > 0) /* to the system, 0 bytes means up to the end */
        posix_fadvise(file->descriptor, source - file->data, (off_t)bytes, POSIX_FADV_WILLNEED);
}

bool mr_is_folder(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

moraine_status mr_folder_list(const char *path,
                              moraine_status (*visit)(void *user, const char *name, moraine_error *error),
                              void *user, moraine_error *error) {
    DIR *folder = opendir(path);
    if (!folder)
        return mr_fail(error, MORAINE_ERROR_IO, "cannot list %s: %s", path, strerror(errno));
    moraine_status status = MORAINE_OK;
    for (const struct dirent *entry; status == MORAINE_OK && (errno = 0, entry = readdir(folder));)
        status = visit(user, entry->d_name, error);
    if (status == MORAINE_OK && errno)
        status = mr_fail(error, MORAINE_ERROR_IO, "cannot list %s: %s", path, strerror(errno));
    closedir(folder);
    return status;
}
