/* Adding up the buffers of engine/job_pictures.c. */
#include "plan/pictures.h"

#include "backend/cpu/encoder.h"
#include "backend/gpu/encoder.h"
#include "model/mmproj.h"

mr_pictures_needs mr_plan_pictures(const mr_model *model, const moraine_plan *plan) {
    const mr_mmproj *mmproj = model->mmproj;
    if (!mmproj || model->weights.first_layer > 0)
        return (mr_pictures_needs){0};
    const uint32_t tokens = mmproj->max_tokens;
    const mr_encoder_needs encoder =
        plan->vision_on_gpu
            ? mr_gpu_encoder_measure(&mmproj->vision, tokens)
            : (mr_encoder_needs){.ram = mr_cpu_encoder_measure(&mmproj->vision, tokens, plan->threads)};
    /* A chunk's pictures, which may jut out at both ends, and the chunk's inputs. */
    const uint64_t rows =
        MR_MIN(model->weights.whole ? plan->max_context : plan->prefill, MR_PICTURE_PASS_ROWS);
    const uint64_t vectors = 2 * (rows + tokens) * mmproj->vision.output_size * sizeof(float);
    return (mr_pictures_needs){encoder.vram, mmproj->decoded_bytes + encoder.ram +
                                                 (uint64_t)tokens * MR_TOKEN_RGB_BYTES + vectors};
}
