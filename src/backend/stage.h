/* Pipeline parallelism: a stage is the consecutive layers that one of several GPUs runs. It looks like a
 * model of its own, except that it may start from the residual streams of the stage before it, and end by
 * passing its own to the next. The n-gram weights go with their layer, and the output head and the MTP layer
 * with the last. */
#ifndef MR_BACKEND_STAGE_H
#define MR_BACKEND_STAGE_H

#include "backend/weights.h"

/* `count` layers from `first` on. It points to `whole`, and to `layers`, which has room for one more. */
mr_weights mr_stage_of(const mr_weights *whole, uint32_t first, uint32_t count, mr_layer *layers);
/* How many attention layers, or DeltaNet layers, come before the stage. */
uint32_t mr_kind_layers_before(const mr_weights *stage, bool attends);

static inline const mr_weights *mr_whole_model(const mr_weights *weights) {
    return weights->whole ? weights->whole : weights;
}

static inline bool mr_has_next_stage(const mr_weights *weights) {
    return weights->first_layer + weights->dims.layers < mr_whole_model(weights)->dims.layers;
}

#endif
