/* Looks near a model for its MTP layer or its vision encoder. Shapes cannot show that a file belongs to the
 * model, since every fine-tune has the same. Its name, its general.name and its place can: docs/models.md has
 * the rules. */
#ifndef MR_MODEL_NEARBY_H
#define MR_MODEL_NEARBY_H

#include "base/path.h"
#include "format/gguf.h"
#include "model/model.h"

typedef struct mr_nearby_kind {
    const char *what, *option; /* for notices */
    bool (*is_named_so)(const char *file_name);
    mr_gguf_role role; /* by which a file of any other name is known */
    /* Fails with MORAINE_ERROR_ARGUMENT if the file's sizes are another model's, and otherwise if it is
     * unusable. */
    moraine_status (*check)(const mr_model *model, mr_gguf *gguf, moraine_error *error);
    /* An MTP layer cannot change an answer. So that of a base model will do, and the smallest is best. It
     * may also lie in a folder MTP. */
    bool is_mtp;
} mr_nearby_kind;

/* `*found` is empty if no file belongs. Adds a notice for the file that is taken and for those passed over.
 * Fails if the only files that may belong are unusable. */
moraine_status mr_nearby_find(mr_model *model, const mr_nearby_kind *kind, mr_path *found,
                              moraine_error *error);

#endif
