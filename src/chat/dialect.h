/* Which of Qwen's chat templates a model's prompts follow. */
#ifndef MR_CHAT_DIALECT_H
#define MR_CHAT_DIALECT_H

#include "moraine.h"

typedef enum mr_dialect { MR_DIALECT_QWEN38, MR_DIALECT_QWEN36, MR_DIALECT_QWEN35 } mr_dialect;

mr_dialect mr_dialect_of(const moraine_model *model);
/* Fails if the model's file has a template with another format of turns than Qwen's. */
moraine_status mr_dialect_check(const moraine_model *model, moraine_error *error);
/* What to tell the user if the model's file has a template that is not known, or NULL. */
const char *mr_dialect_warning(const moraine_model *model);

#endif
