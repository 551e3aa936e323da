/* Shared folders on Linux. */
#include "base/os_shared.h"

#include "base/os.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

moraine_status mr_folder_create_private(const char *path, moraine_error *error) {
    char part[PATH_MAX];
    if (snprintf(part, sizeof part, "%s/", path) >= (int)sizeof part)
        return mr_fail(error, MORAINE_ERROR_IO, "cannot create %.200s...: %s", path, strerror(ENAMETOOLONG));
    for (char *slash = strchr(part + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (!mr_is_folder(part) && mkdir(part, S_IRWXU) != 0 && errno != EEXIST)
            return mr_fail(error, MORAINE_ERROR_IO, "cannot create %s: %s", part, strerror(errno));
        *slash = '/';
    }
    struct stat status;
    if (stat(part, &status) != 0)
        return mr_fail(error, MORAINE_ERROR_IO, "cannot use %s: %s", path, strerror(errno));
    if (status.st_uid != geteuid())
        return mr_fail(error, MORAINE_ERROR_IO, "%s belongs to another user: choose a folder of your own",
                       path);
    if ((status.st_mode & (S_IRWXG | S_IRWXO)) && chmod(path, S_IRWXU) != 0)
        return mr_fail(error, MORAINE_ERROR_IO, "cannot make %s private: %s", path, strerror(errno));
    return MORAINE_OK;
}

moraine_status mr_lock_take(const char *path, double seconds, int *lock, moraine_error *error) {
    *lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (*lock < 0)
        return mr_fail(error, MORAINE_ERROR_IO, "cannot open %s: %s", path, strerror(errno));
    const double deadline = mr_seconds() + seconds;
    while (flock(*lock, LOCK_EX | LOCK_NB) != 0) {
        const int failure = errno;
        if (failure != EWOULDBLOCK || mr_seconds() > deadline) {
            close(*lock);
            return mr_fail(error, MORAINE_ERROR_IO, "cannot lock %s: %s", path,
                           failure == EWOULDBLOCK ? "another process keeps it" : strerror(failure));
        }
        nanosleep(&(struct timespec){.tv_nsec = 10000000}, NULL);
    }
    return MORAINE_OK;
}

void mr_lock_release(int lock) {
    close(lock);
}

void mr_file_discard(const char *path) {
    unlink(path);
}

void mr_folder_discard(const char *path) {
    rmdir(path);
}

void mr_file_touch(const char *path) {
    utimensat(AT_FDCWD, path, NULL, 0);
}

double mr_file_changed(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 ? (double)status.st_mtim.tv_sec + 1e-9 * (double)status.st_mtim.tv_nsec
                                    : 0;
}
