/* The memory that pictures take: decoding, the vision encoder, and the embeddings that wait for prefill.
 * Pure. */
#ifndef MR_PLAN_PICTURES_H
#define MR_PLAN_PICTURES_H

#include "backend/vision.h"
#include "model/model.h"

enum {
    MR_PICTURE_PASS_ROWS = 8192, /* the most in a pass, while a prompt has pictures left */
    MR_TOKEN_RGB_BYTES = 3 * MR_TOKEN_SIDE * MR_TOKEN_SIDE,
};

/* The most that the pictures of an engine's jobs take at a time, given that one job at a time has embeddings.
 */
typedef struct mr_pictures_needs {
    uint64_t vram, ram;
} mr_pictures_needs;

/* Zeros for a model without an encoder, and for all pipeline stages but the first. Goes by the plan's
 * `vision_on_gpu`, `prefill`, `max_context` and `threads`. */
mr_pictures_needs mr_plan_pictures(const mr_model *model, const moraine_plan *plan);

#endif
