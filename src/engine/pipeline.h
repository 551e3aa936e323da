/* A back end that runs a model on several GPUs, each of which has a section of its layers.
 *
 * The streams go from one GPU to the next through RAM, once a pass. A pass that is longer than the GPUs take
 * is cut into pieces, and each GPU works on one piece while the next works on the piece before. The chain
 * runs only whole passes. Its saved states are those of one GPU, so they outlive any change of the split. */
#ifndef MR_ENGINE_PIPELINE_H
#define MR_ENGINE_PIPELINE_H

#include "backend/backend.h"
#include "device/device.h"

typedef struct mr_stage_backend {
    mr_device *device;
    mr_backend *backend; /* a GPU back end */
} mr_stage_backend;

/* The links take `piece_rows` rows in a pass, and outlive the chain. */
moraine_status mr_pipeline_new(const mr_stage_backend *links, uint32_t count, uint32_t piece_rows,
                               mr_backend **result, moraine_error *error);

#endif
