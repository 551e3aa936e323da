/* Whether and how far YaRN stretches a model's context, by its keys and the user's wish. rope.h has the
 * equations. */
#ifndef MR_MODEL_YARN_H
#define MR_MODEL_YARN_H

#include "model/model.h"

/* As moraine_model_scale_rope: sets the model's `yarn` and `context`. With all of `wish` 0, the keys decide.
 */
moraine_status mr_model_scale_rope(mr_model *model, const moraine_rope_scaling *wish, moraine_error *error);
/* 0 without YaRN. */
uint64_t mr_yarn_fingerprint(const mr_yarn *yarn);

#endif
