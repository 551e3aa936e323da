/* Direct I/O on Linux. */
#include "base/os_direct.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

struct mr_direct {
    int descriptor;
};

static bool are_one_file(int first, int second) {
    struct stat a, b;
    return fstat(first, &a) == 0 && fstat(second, &b) == 0 && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

mr_direct *mr_direct_open(const mr_file *file) {
    const int descriptor =
        file->cache == MR_CACHE_ALL ? -1 : open(file->path, O_RDONLY | O_CLOEXEC | O_DIRECT);
    if (descriptor < 0)
        return NULL;
    /* The name may have passed to another file since the model was opened. */
    mr_direct *direct = are_one_file(descriptor, file->descriptor) ? malloc(sizeof *direct) : NULL;
    if (direct)
        direct->descriptor = descriptor;
    else
        close(descriptor);
    return direct;
}

void mr_direct_close(mr_direct *direct) {
    if (direct)
        close(direct->descriptor);
    free(direct);
}

size_t mr_direct_read(const mr_direct *direct, uint64_t offset, size_t bytes, void *destination) {
    ssize_t got;
    do
        got = pread(direct->descriptor, destination, bytes, (off_t)offset);
    while (got < 0 && errno == EINTR);
    return got < 0 ? 0 : (size_t)got;
}

bool mr_file_is_cached(const mr_file *file, const uint8_t *source) {
    const uintptr_t skew = (uintptr_t)source % (uintptr_t)sysconf(_SC_PAGESIZE);
    unsigned char state = 0;
    return file->cache == MR_CACHE_ALL || (mincore((void *)(source - skew), 1, &state) == 0 && state & 1);
}
