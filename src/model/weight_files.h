/* The files that an engine reads its weights from, and whether they are still what they were. */
#ifndef MR_MODEL_WEIGHT_FILES_H
#define MR_MODEL_WEIGHT_FILES_H

#include "base/os_guard.h"
#include "model/model.h"

typedef struct mr_weight_files {
    const mr_file **files;    /* the model's shards, then the MTP layer's, then the vision encoder's */
    size_t count, text_count; /* with and without the encoder's */
    mr_file_guard *guard;
} mr_weight_files;

/* `files` is all zeros, and needs closing even after a failure. */
moraine_status mr_weight_files_open(mr_weight_files *files, const mr_model *model, moraine_error *error);
void mr_weight_files_close(mr_weight_files *files);
/* As moraine_engine_check, but from any thread. Call it after computing, and before the result is used. */
moraine_status mr_weight_files_check(const mr_weight_files *files, moraine_error *error);

#endif
