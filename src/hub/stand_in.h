/* Stand-ins for files that are not downloaded: sparse files of the real size, with a header and no weights.
 * The loader checks them, and the planner plans for them, exactly as for the real ones. */
#ifndef MR_HUB_STAND_IN_H
#define MR_HUB_STAND_IN_H

#include "base/path.h"
#include "base/text.h"
#include "hub/catalog.h"
#include "hub/source.h"

/* Start from all zeros. */
typedef struct mr_stand_ins {
    mr_path folder;             /* a private temporary one, made with the first file */
    mr_path model, mtp, vision; /* empty if there is none */
} mr_stand_ins;

/* Writes the file `name`, and stores its path. */
moraine_status mr_stand_in_write(mr_stand_ins *stand_ins, const char *name, mr_text header, uint64_t size,
                                 mr_path *path, moraine_error *error);
/* The same, with the header read from the hub. */
moraine_status mr_stand_in_fetch(mr_stand_ins *stand_ins, const mr_hub_file *file,
                                 const mr_hub_source *source, const moraine_options *callbacks, mr_path *path,
                                 moraine_error *error);
/* Removes one, and empties `path`. */
void mr_stand_in_discard(mr_path *path);
/* What the model's header says of its licence, or else where to look. */
void mr_stand_ins_licence(const mr_stand_ins *stand_ins, char *licence, size_t capacity);
/* Takes the folder out of a message about the files. */
void mr_stand_ins_shorten(const mr_stand_ins *stand_ins, moraine_error *error);
void mr_stand_ins_remove(mr_stand_ins *stand_ins);

#endif
