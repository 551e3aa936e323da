/* Changing files on Linux. */
#include "base/os_write.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

bool mr_path_exists(const char *path) {
    return access(path, F_OK) == 0 || (errno != ENOENT && errno != ENOTDIR);
}

/* Cuts `path` short at each slash in turn, and restores it. */
static moraine_status create_folders(char *path, moraine_error *error) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (!mr_path_exists(path) && mkdir(path, 0777) != 0 && errno != EEXIST)
            return mr_fail(error, MORAINE_ERROR_IO, "cannot create %s: %s", path, strerror(errno));
        *slash = '/';
    }
    return MORAINE_OK;
}

/* Returns an errno value. */
static int write_and_close(int descriptor, const uint8_t *bytes, size_t size) {
    int failure = 0;
    for (size_t done = 0; done < size && !failure;) {
        ssize_t written = write(descriptor, bytes + done, size - done);
        if (written >= 0)
            done += (size_t)written;
        else if (errno != EINTR)
            failure = errno;
    }
    if (!failure && fsync(descriptor) != 0)
        failure = errno;
    if (close(descriptor) != 0 && !failure)
        failure = errno;
    return failure;
}

moraine_status mr_file_replace(const char *path, const void *bytes, size_t size, moraine_error *error) {
    char draft[PATH_MAX];
    if (snprintf(draft, sizeof draft, "%s.XXXXXX", path) >= (int)sizeof draft)
        return mr_fail(error, MORAINE_ERROR_IO, "cannot write %.200s...: %s", path, strerror(ENAMETOOLONG));
    MR_TRY(create_folders(draft, error));

    int descriptor = mkostemp(draft, O_CLOEXEC);
    int failure = descriptor < 0 ? errno : write_and_close(descriptor, bytes, size);
    if (!failure && rename(draft, path) != 0)
        failure = errno;
    if (!failure)
        return MORAINE_OK;
    if (descriptor >= 0)
        unlink(draft);
    return mr_fail(error, MORAINE_ERROR_IO, "cannot write %s: %s", path, strerror(failure));
}

void mr_file_evict(const mr_file *file, const uint8_t *source, size_t bytes) {
    if (file->cache != MR_CACHE_ALL && bytes > 0) /* to the system, 0 bytes means up to the end */
        posix_fadvise(file->descriptor, source - file->data, (off_t)bytes, POSIX_FADV_DONTNEED);
}
