#include "engine/job_pictures.h"

#include "backend/cpu/encoder.h"
#include "backend/gpu/encoder.h"
#include "engine/engine.h"
#include "engine/picture.h"
#include "model/mmproj.h"

#include <stdlib.h>

/* The encoder overshoots these by a block or a layer. A new request waits for the first, and answers for the
 * second. */
#define STEP_SECONDS 0.2
#define HURRIED_STEP_SECONDS 0.15

enum { OVERTAKING_RATIO = 4 };

typedef struct mr_encode_task {
    uint32_t index;
    mr_decode_task *rendering;
    mr_encoding encoding;
} mr_encode_task;

moraine_status mr_job_pictures_open(mr_job_pictures *gallery, const moraine_model *model,
                                    const moraine_request *request, moraine_token *tokens,
                                    moraine_error *error) {
    if (request->picture_count == 0)
        return MORAINE_OK;
    gallery->spans = calloc(request->picture_count, sizeof *gallery->spans);
    gallery->pictures = calloc(request->picture_count, sizeof(moraine_picture *));
    if (!gallery->spans || !gallery->pictures)
        return mr_fail_memory(error, "a request");
    for (const mr_picture_span *last = NULL; gallery->count < request->picture_count;
         last = &gallery->spans[gallery->count++]) {
        const moraine_picture *picture = request->pictures[gallery->count];
        uint32_t first = last ? mr_picture_span_end(last) : 0;
        if (!picture || picture->model != model)
            return mr_fail(error, MORAINE_ERROR_ARGUMENT, "picture %u was not opened for this model",
                           gallery->count);
        if (!mr_picture_find(picture, tokens, (uint32_t)request->prompt_count, &first))
            return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                           "the prompt has no place for picture %u: put in each picture's tokens, in the "
                           "order of the list",
                           gallery->count);
        mr_picture_stamp(picture, tokens + first);
        gallery->spans[gallery->count] =
            (mr_picture_span){first, picture->info.rows, picture->info.columns,
                              .rope_position = mr_rope_position_after(last, first)};
        gallery->pictures[gallery->count] = mr_picture_hold(picture);
    }
    return MORAINE_OK;
}

void mr_job_pictures_free(mr_job_pictures *gallery) {
    mr_job_pictures_drop(gallery, UINT32_MAX);
    for (uint32_t i = 0; i < gallery->count; i++)
        moraine_picture_free(gallery->pictures[i]);
    free(gallery->spans);
    free(gallery->pictures);
    *gallery = (mr_job_pictures){0};
}

/* ---- One picture ---- */

static void put_away(mr_job_pictures *gallery) {
    mr_encode_task *easel = gallery->task;
    if (!easel)
        return;
    mr_encoding_end(&easel->encoding);
    mr_decode_task_free(easel->rendering);
    free(easel->encoding.vectors);
    free(easel);
    gallery->task = NULL;
}

static moraine_status set_up(mr_job_pictures *gallery, const mr_vision *vision, uint32_t index,
                             moraine_error *error) {
    const mr_picture_span *inset = &gallery->spans[index];
    const size_t tokens = (size_t)inset->rows * inset->columns;
    put_away(gallery);
    mr_encode_task *easel = gallery->task = calloc(1, sizeof *easel);
    if (!easel)
        return mr_fail_memory(error, "a picture");
    easel->index = index;
    easel->encoding = (mr_encoding){vision, inset->rows, inset->columns,
                                    .vectors = calloc(tokens * vision->output_size, sizeof(float))};
    const moraine_status status =
        easel->encoding.vectors ? mr_decode_task_start(gallery->pictures[index], &easel->rendering, error)
                                : mr_fail_memory(error, "a picture");
    if (status != MORAINE_OK)
        put_away(gallery);
    return status;
}

static moraine_status encode(moraine_engine *engine, mr_encode_task *easel, bool hurried,
                             moraine_error *error) {
    MR_TRY(mr_decode_task_pixels(easel->rendering, &easel->encoding.rgb, error));
    const double deadline = mr_seconds() + (hurried ? HURRIED_STEP_SECONDS : STEP_SECONDS);
    if (!engine->plan.vision_on_gpu)
        return mr_cpu_encode(&easel->encoding, engine->level, engine->pool, deadline, error);
    moraine_status status;
    do {
        mr_backend *first = mr_experts_backend(mr_gpus_experts(&engine->gpus, 0));
        status = mr_gpu_encode(first, &easel->encoding, deadline, error);
    } while (status == MORAINE_ERROR_MEMORY && mr_slots_evict_idle(&engine->slots));
    return status;
}

/* ---- A pass's pictures ---- */

/* The first that lacks its vectors, or their count. */
static uint32_t first_missing(const mr_job_pictures *gallery, uint32_t from, uint32_t to) {
    for (uint32_t i = 0; i < gallery->count && gallery->spans[i].first < to; i++)
        if (mr_picture_span_end(&gallery->spans[i]) > from && !gallery->spans[i].vectors)
            return i;
    return gallery->count;
}

bool mr_job_pictures_are_ready(const mr_job_pictures *gallery, uint32_t from, uint32_t to) {
    return first_missing(gallery, from, to) == gallery->count;
}

bool mr_job_pictures_is_decoding(const mr_job_pictures *gallery) {
    return gallery->task && !mr_decode_task_is_done(gallery->task->rendering);
}

moraine_status mr_job_pictures_prepare(mr_job_pictures *gallery, moraine_engine *engine, uint32_t from,
                                       uint32_t to, bool hurried, moraine_error *error) {
    const uint32_t index = first_missing(gallery, from, to);
    if (!gallery->task || gallery->task->index != index)
        MR_TRY(set_up(gallery, &engine->model->files->mmproj->vision, index, error));
    mr_encode_task *easel = gallery->task;
    if (mr_job_pictures_is_decoding(gallery))
        return MORAINE_OK;
    MR_TRY(encode(engine, easel, hurried, error));
    if (easel->encoding.done) {
        gallery->spans[index].vectors = easel->encoding.vectors;
        gallery->encoded++;
        gallery->overtaken = false;
        easel->encoding.vectors = NULL;
        put_away(gallery);
    }
    return MORAINE_OK;
}

void mr_job_pictures_drop(mr_job_pictures *gallery, uint32_t position) {
    for (uint32_t i = 0; i < gallery->count && mr_picture_span_end(&gallery->spans[i]) <= position; i++) {
        free(gallery->spans[i].vectors);
        gallery->spans[i].vectors = NULL;
        if (gallery->task && gallery->task->index == i)
            put_away(gallery);
    }
}

/* ---- Overtaking ---- */

typedef struct load {
    uint64_t tokens, pixels;
} load;

static load load_from(const mr_job_pictures *gallery, uint32_t position) {
    load sum = {0};
    for (uint32_t i = gallery->count; i-- > 0 && mr_picture_span_end(&gallery->spans[i]) > position;) {
        const moraine_picture_info *info = &gallery->pictures[i]->info;
        sum.tokens += (uint64_t)info->rows * info->columns;
        sum.pixels += (uint64_t)info->width * info->height;
    }
    return sum;
}

bool mr_job_pictures_overtake(mr_job_pictures *gallery, uint32_t position, mr_job_pictures *oldest,
                              uint32_t its_position) {
    if (!gallery->overtaking && !oldest->overtaken &&
        (!oldest->task || mr_job_pictures_is_decoding(oldest))) {
        const load own = load_from(gallery, position), other = load_from(oldest, its_position);
        oldest->overtaken = gallery->overtaking =
            own.tokens <= gallery->pictures[0]->model->info.picture_tokens &&
            (own.pixels <= other.pixels / OVERTAKING_RATIO || own.tokens <= other.tokens / OVERTAKING_RATIO);
    }
    if (gallery->overtaking)
        put_away(oldest);
    return gallery->overtaking;
}
