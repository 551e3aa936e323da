/* Model names as publishers write them, in file names and in general.name. */
#ifndef MR_MODEL_NAMES_H
#define MR_MODEL_NAMES_H

#include "base/text.h"

/* The words of a name that tell one model from another, in lower case and each followed by a space. Both
 * "mmproj-Qwen3.8-Flash-Next-BF16.gguf" and "Qwen3.8 Flash Next GSQ-RCO" give "qwen3.8 flash next ". Empty
 * for a name without any, such as "mmproj-F16.gguf". */
typedef struct mr_model_name {
    char words[256];
} mr_model_name;

mr_model_name mr_model_name_of(mr_text text);
/* Whether the name is a quantisation's and nothing more, as in "UD-Q4_K_XL". */
bool mr_is_quantisation_name(mr_text text);

/* What one name says about a model's, from the least to the most alike. */
typedef enum mr_name_match {
    MR_NAME_UNKNOWN, /* one of them is empty */
    MR_NAME_DIFFERS,
    MR_NAME_INSIDE, /* as "Qwen3.8-Flash-Next" is in "Swift-Qwen3.8-Flash-Next": that of a base model */
    MR_NAME_STARTS, /* the model's name, or its first words */
} mr_name_match;

mr_name_match mr_model_name_match(const mr_model_name *name, const mr_model_name *model);

#endif
