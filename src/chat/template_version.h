/* Which version of Qwen's chat template a model's prompts follow. */
#ifndef MR_CHAT_TEMPLATE_VERSION_H
#define MR_CHAT_TEMPLATE_VERSION_H

#include "moraine.h"

typedef enum mr_template_version {
    MR_TEMPLATE_QWEN38,
    MR_TEMPLATE_QWEN36,
    MR_TEMPLATE_QWEN35
} mr_template_version;

mr_template_version mr_template_version_of(const moraine_model *model);
/* Fails if the model's file has a template with another format of turns than Qwen's. */
moraine_status mr_template_check(const moraine_model *model, moraine_error *error);
/* What to tell the user if the model's file has a template that is not known, or NULL. */
const char *mr_template_warning(const moraine_model *model);

#endif
