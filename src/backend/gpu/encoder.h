/* The vision encoder on the GPU. It keeps nothing in VRAM: each call takes a workspace from the pool, and
 * streams the weights through it one matrix at a time. */
#ifndef MR_BACKEND_GPU_ENCODER_H
#define MR_BACKEND_GPU_ENCODER_H

#include "backend/backend.h"
#include "backend/vision.h"

typedef struct mr_encoder_needs {
    uint64_t vram, ram;
} mr_encoder_needs;

/* The most that an encoding of `tokens` takes. */
mr_encoder_needs mr_gpu_encoder_measure(const mr_vision *vision, uint32_t tokens);
/* Call it between passes of `backend`, which is a single GPU's. It runs at least one layer, and goes on until
 * it is done or mr_seconds has passed `deadline`. The result does not depend on where it pauses. */
moraine_status mr_gpu_encode(mr_backend *backend, mr_encoding *encoding, double deadline,
                             moraine_error *error);

#endif
