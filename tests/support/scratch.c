#include "support/scratch.h"

#include "support/testing.h"

#include <ftw.h>
#include <stdio.h>

static char folder[512];

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static void remove_folder(void) {
    nftw(folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

scratch_name scratch_path(const char *name) {
    if (!folder[0]) {
        const char *parent = getenv("TMPDIR");
        snprintf(folder, sizeof folder, "%s/moraine-XXXXXX", parent ? parent : "/tmp");
        if (!mkdtemp(folder))
            fail_with("cannot create %s", folder);
        atexit(remove_folder);
    }
    scratch_name path;
    snprintf(path.text, sizeof path.text, "%s/%s", folder, name);
    return path;
}

scratch_name scratch_write(const char *name, const void *bytes, size_t size) {
    scratch_name path = scratch_path(name);
    FILE *file = fopen(path.text, "wb");
    if (!file)
        fail_with("cannot create %s", path.text);
    size_t written = fwrite(bytes, 1, size, file);
    if (fclose(file) != 0 || written != size)
        fail_with("cannot write %s", path.text);
    return path;
}
