/* The expert profile: the file that keeps the experts' probabilities and the measured rates from one start to
 * the next. */
#ifndef MR_EXPERTS_POLICY_PROFILE_H
#define MR_EXPERTS_POLICY_PROFILE_H

#include "experts/policy/split.h"

typedef struct mr_expert_profile {
    uint64_t fingerprint; /* of the model */
    uint32_t experts;
    float *probabilities; /* [experts], the caller's; see mr_ranking_export */
    uint32_t per_layer;
    float tokens;
    mr_split_rates rates;
    uint32_t before, after; /* of a pipeline stage: the model's other experts, which share the file */
} mr_expert_profile;

/* The caller sets the first four fields and the last two. The file may have a layer more or less, as the
 * MTP layer comes and goes: probabilities that it lacks are left alone. A missing file is no failure:
 * `*found` is then false. */
moraine_status mr_expert_profile_load(const char *path, mr_expert_profile *profile, bool *found,
                                      moraine_error *error);
/* Replaces the file in one step, and creates its folders. Refuses to replace one of a later version. A
 * stage keeps the others' probabilities, and the first one's rates stand for all. */
moraine_status mr_expert_profile_save(const char *path, const mr_expert_profile *profile,
                                      moraine_error *error);

#endif
