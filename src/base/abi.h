/* Callers' structures, which start with their size and may come from another version of moraine.h. */
#ifndef MR_BASE_ABI_H
#define MR_BASE_ABI_H

#include "base/error.h"

/* Copies the fields that `theirs` has over the defaults in `ours`, whose own `size` is set. `theirs` may be
 * NULL. Fields that this version does not know must be zero. `type` names the structure in errors. */
moraine_status mr_sized_read(void *ours, const void *theirs, const char *type, moraine_error *error);
/* Copies the fields that both have, other than `size`. */
void mr_sized_copy(void *to, const void *from);

#endif
