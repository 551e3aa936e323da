/* Sampling parameters: their valid ranges, and the values that the model's authors recommend. */
#ifndef MR_SAMPLING_PARAMS_H
#define MR_SAMPLING_PARAMS_H

#include "moraine.h"

typedef struct mr_gguf mr_gguf;
typedef struct mr_model mr_model;

/* Refuses values outside their range, naming them. */
moraine_status mr_sampling_check(const moraine_sampling *sampling, moraine_error *error);
/* As moraine_sampling_recommend. */
void mr_sampling_recommend(const mr_gguf *gguf, bool thinking, moraine_sampling *sampling);
/* Adds a notice for each of the file's general.sampling keys that asks for something else. */
moraine_status mr_sampling_note_unused(mr_model *model, moraine_error *error);

#endif
