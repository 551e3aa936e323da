/* Finds each weight among a model's tensors, and checks its shape. */
#ifndef MR_MODEL_BIND_H
#define MR_MODEL_BIND_H

#include "format/gguf.h"
#include "model/model.h"

/* Fills the weights of a model whose hyperparameters are read. Release them after a failure too. */
moraine_status mr_bind_weights(mr_model *model, moraine_error *error);
void mr_bind_release(mr_model *model);

#endif
