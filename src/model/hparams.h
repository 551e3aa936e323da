/* A model's hyperparameters, read from its keys and checked against its tensors and against what the kernels
 * can run. */
#ifndef MR_MODEL_HPARAMS_H
#define MR_MODEL_HPARAMS_H

#include "format/gguf.h"
#include "model/model.h"

bool mr_hparams_runs(mr_text architecture);
/* Fills `model->hash`, the dimensions, and the layers with their kinds but no weights. */
moraine_status mr_hparams_read(mr_model *model, moraine_error *error);
/* Checks that a model turns a picture's tokens as rotation.h does. Text is the same either way. */
moraine_status mr_hparams_check_pictures(const mr_gguf *gguf, moraine_error *error);
/* One more than the highest N among the tensors whose names start with `prefix` and then N. */
uint32_t mr_hparams_count_blocks(const mr_gguf *gguf, const char *prefix);
/* Checks by its keys that `gguf` holds a draft layer for the model. Fails with MORAINE_ERROR_ARGUMENT if it
 * holds none, or that of another model. `doubled` is as in mr_dims. */
moraine_status mr_hparams_check_mtp(const mr_model *model, const mr_gguf *gguf, bool *doubled,
                                    moraine_error *error);

#endif
