/* The vision encoder on the GPU. It keeps nothing there: its matrices cross PCIe one at a time, into a loan
 * from the pool that ends with each call. */
#ifndef MR_BACKEND_GPU_ENCODER_H
#define MR_BACKEND_GPU_ENCODER_H

#include "backend/backend.h"
#include "backend/vision.h"

typedef struct mr_encoder_needs {
    uint64_t vram, ram;
} mr_encoder_needs;

/* The most that an encoding of `tokens` takes. */
mr_encoder_needs mr_gpu_encoder_measure(const mr_vision *vision, uint32_t tokens);
/* Between passes of `backend`, which is one card's. Runs a layer at least, and then until it is done or
 * mr_seconds has passed `deadline`. The result does not depend on that. */
moraine_status mr_gpu_encode(mr_backend *backend, mr_encoding *encoding, double deadline,
                             moraine_error *error);

#endif
