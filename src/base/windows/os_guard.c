/* Guarding mapped files on Windows, which lets nobody write to a file that mr_file_open holds. A file server
 * may not enforce that, so the size and the time of the last write are compared too. */
#include "base/os_guard.h"

#include "base/os_disk.h"

#include <stdlib.h>

struct mr_file_guard {
    const mr_file *const *files;
    size_t count;
    const mr_file *_Atomic changed;
};

moraine_status mr_file_guard_new(const mr_file *const *files, size_t count, mr_file_guard **guard,
                                 moraine_error *error) {
    if (!(*guard = calloc(1, sizeof **guard)))
        return mr_fail_memory(error, "the list of the model's files");
    (*guard)->files = files;
    (*guard)->count = count;
    return MORAINE_OK;
}

void mr_file_guard_free(mr_file_guard *guard) {
    free(guard);
}

const mr_file *mr_file_guard_check(mr_file_guard *guard) {
    for (size_t i = 0; i < guard->count && !guard->changed; i++) {
        const mr_file *file = guard->files[i];
        mr_file_version now;
        if (file->descriptor >= 0 &&
            (!mr_descriptor_version(file->descriptor, &now) || now.size != file->version.size ||
             now.modified != file->version.modified))
            guard->changed = file;
    }
    return guard->changed;
}
