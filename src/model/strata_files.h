/* Strata's expert profile and draft vocabulary, which affect only a model's speed. A failure leaves the model
 * as it was. */
#ifndef MR_MODEL_STRATA_FILES_H
#define MR_MODEL_STRATA_FILES_H

#include "model/model.h"

/* As moraine_model_add_expert_profile. */
moraine_status mr_model_add_expert_profile(mr_model *model, const char *path, moraine_error *error);
/* As moraine_model_add_draft_vocabulary. */
moraine_status mr_model_add_draft_vocabulary(mr_model *model, const char *path, moraine_error *error);

#endif
