/* A temporary folder for a test's files. */
#include "support/scratch.h"

#include "base/os_write.h"
#include "support/testing.h"

#include <ftw.h>
#include <limits.h>
#include <stdio.h>

static char folder[PATH_MAX / 2];

int scratch_create(void **state) {
    (void)state;
    const char *parent = getenv("TMPDIR");
    snprintf(folder, sizeof folder, "%s/moraine-test-XXXXXX", parent && parent[0] ? parent : "/tmp");
    return mkdtemp(folder) ? 0 : -1;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

int scratch_remove(void **state) {
    (void)state;
    return nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

const char *scratch_path(const char *name) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return path;
}

const char *scratch_write(const char *name, const void *bytes, size_t size) {
    const char *path = scratch_path(name);
    assert_ok(mr_file_replace(path, bytes, size, &error));
    return path;
}
