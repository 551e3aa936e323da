/* Finds each weight among a model's tensors, and checks its shape. */
#ifndef MR_MODEL_BIND_H
#define MR_MODEL_BIND_H

#include "format/gguf.h"
#include "model/mmproj.h"
#include "model/mtp.h"

/* Fills the weights of a model whose hyperparameters are read. Release its storage after a failure too. */
moraine_status mr_bind_weights(mr_model *model, moraine_error *error);
/* The same for the model's MTP layer in `gguf`. */
moraine_status mr_bind_mtp(const mr_model *model, const mr_gguf *gguf, mr_mtp *mtp, moraine_error *error);
/* The same for a vision encoder whose sizes are read. */
moraine_status mr_bind_vision(mr_mmproj *mmproj, moraine_error *error);
void mr_bind_release(struct mr_model_storage *storage);

#endif
