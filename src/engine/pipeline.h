/* Pipeline parallelism: a back end that runs a model on several GPUs, each stage with a range of its layers,
 * as llama.cpp's layer split does.
 *
 * The residual streams go from one stage to the next through RAM, once a pass. In decode the stages take
 * turns. Prefill is pipeline parallel: a pass that is longer than the stages take is cut into micro-batches
 * (ubatches), and each stage works on one while the next stage works on the one before.
 *
 * The pipeline runs only whole passes. Its saved states have the format of a single GPU's, so they outlive
 * any change of the split. */
#ifndef MR_ENGINE_PIPELINE_H
#define MR_ENGINE_PIPELINE_H

#include "backend/backend.h"
#include "device/device.h"

typedef struct mr_stage_backend {
    mr_device *device;
    mr_backend *backend; /* a GPU back end */
} mr_stage_backend;

/* The stages take `ubatch_rows` rows in a pass, and outlive the pipeline. */
moraine_status mr_pipeline_new(const mr_stage_backend *stages, uint32_t count, uint32_t ubatch_rows,
                               mr_backend **result, moraine_error *error);

#endif
