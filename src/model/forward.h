/* The forward pass, written once for every back end. */
#ifndef MR_MODEL_FORWARD_H
#define MR_MODEL_FORWARD_H

#include "backend/backend.h"

/* Advances the batch's sequences, unless it is a draft pass, and reports the logits it asks for. After a
 * failure their states are undefined until they are cleared or loaded from a checkpoint. */
moraine_status mr_forward(mr_backend *backend, const mr_batch *batch, moraine_error *error);

#endif
