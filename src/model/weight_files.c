/* Lists a model's mapped files, and guards them against changes. */
#include "model/weight_files.h"

#include "base/numbers.h"
#include "base/os_disk.h"
#include "format/gguf.h"
#include "model/mmproj.h"
#include "model/mtp.h"

#include <stdlib.h>

/* Only counts them while `files` has no list. */
static void list_files(mr_weight_files *files, const mr_model *model) {
    const mr_gguf *sets[] = {model->gguf, model->mtp ? model->mtp->gguf : NULL,
                             model->mmproj ? model->mmproj->gguf : NULL};
    files->count = 0;
    for (size_t set = 0; set < MR_COUNT(sets); set++) {
        files->text_count = files->count;
        for (size_t i = 0; mr_gguf_file(sets[set], i); i++, files->count++)
            if (files->files)
                files->files[files->count] = mr_gguf_file(sets[set], i);
    }
}

moraine_status mr_weight_files_open(mr_weight_files *files, const mr_model *model, moraine_error *error) {
    list_files(files, model);
    if (!(files->files = calloc(files->count + 1, sizeof(const mr_file *))))
        return mr_fail_memory(error, "the list of the model's files");
    list_files(files, model);
    MR_TRY(mr_file_guard_new(files->files, files->count, &files->guard, error));
    return mr_weight_files_check(files, error);
}

void mr_weight_files_close(mr_weight_files *files) {
    mr_file_guard_free(files->guard);
    free(files->files);
    *files = (mr_weight_files){0};
}

moraine_status mr_weight_files_check(const mr_weight_files *files, moraine_error *error) {
    const mr_file *file = mr_file_guard_check(files->guard);
    if (!file)
        return MORAINE_OK;
    mr_file_version now;
    if (!mr_descriptor_version(file->descriptor, &now) ||
        (__atomic_load_n(&file->lost, __ATOMIC_SEQ_CST) && now.changed == file->version.changed))
        return mr_fail(error, MORAINE_ERROR_IO,
                       "%s can no longer be read: check the file and its disk, then start again", file->path);
    return mr_fail(
        error, MORAINE_ERROR_IO,
        "%s has changed%s while in use: start again once it is complete. To replace a file that is "
        "in use, write the new one under another name and rename it",
        file->path, now.size < file->size ? " and shrunk" : "");
}
