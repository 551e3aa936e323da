/* The file in which the engine keeps what it learnt about a model and a machine. */
#ifndef MR_EXPERTS_PROFILE_H
#define MR_EXPERTS_PROFILE_H

#include "experts/split.h"

typedef struct mr_learnt {
    uint64_t fingerprint; /* of the model */
    uint32_t experts;
    float *chances; /* [experts], the caller's; see mr_ranking_export */
    uint32_t in_a_layer;
    float tokens;
    mr_split_rates rates;
    uint32_t before, after; /* of a section: the model's other experts, which share the file */
} mr_learnt;

/* The caller sets the first four fields and the last two. The file may have a layer more or less, as the
 * draft layer comes and goes: chances that it lacks are left alone. A missing file is no failure: `*found` is
 * then false. */
moraine_status mr_learnt_load(const char *path, mr_learnt *learnt, bool *found, moraine_error *error);
/* Replaces the file in one step, and creates its folders. Refuses to replace one of a later version. A
 * section keeps the others' chances, and the first one's rates stand for all. */
moraine_status mr_learnt_save(const char *path, const mr_learnt *learnt, moraine_error *error);

#endif
