/* Control vectors (activation steering) in llama.cpp's format: a GGUF with an f32 tensor direction.L for each
 * layer L that it steers. After that layer the direction is added to each residual stream, or projected out
 * of it. */
#ifndef MR_MODEL_CONTROL_VECTORS_H
#define MR_MODEL_CONTROL_VECTORS_H

#include "model/model.h"

/* As moraine_model_steer. */
moraine_status mr_model_steer(mr_model *model, const moraine_steering *steering, moraine_error *error);

#endif
