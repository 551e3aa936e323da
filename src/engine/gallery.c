#include "engine/gallery.h"

#include "backend/cpu/encoder.h"
#include "backend/gpu/encoder.h"
#include "engine/handles.h"
#include "engine/picture.h"
#include "model/mmproj.h"

#include <pthread.h>
#include <stdlib.h>

#define STEP_SECONDS 0.3 /* the encoder overshoots it by a block or a layer: see pacing.h */

enum { TOKEN_BYTES = 3 * MR_TOKEN_SIDE * MR_TOKEN_SIDE };

/* A decoder cannot be stopped halfway and may take a second, so it has a thread of its own. */
typedef struct mr_easel {
    uint32_t index;
    const moraine_picture *picture;
    pthread_t thread;
    bool threaded; /* and not yet joined */
    atomic_bool decoded;
    moraine_error outcome;
    mr_encoding encoding;
    uint8_t rgb[];
} mr_easel;

mr_gallery_needs mr_gallery_measure(const mr_model *model, const moraine_plan *plan) {
    const mr_mmproj *mmproj = model->mmproj;
    if (!mmproj || model->weights.first_layer > 0)
        return (mr_gallery_needs){0};
    const uint32_t tokens = mmproj->max_tokens;
    const mr_encoder_needs encoder =
        plan->vision_on_gpu
            ? mr_gpu_encoder_measure(&mmproj->vision, tokens)
            : (mr_encoder_needs){.ram = mr_cpu_encoder_measure(&mmproj->vision, tokens, plan->threads)};
    /* A chunk's pictures, which may jut out at both ends, and the chunk's inputs. */
    const uint64_t rows = MR_MIN(model->weights.whole ? plan->max_context : plan->prefill, MR_GALLERY_ROWS);
    const uint64_t vectors = 2 * (rows + tokens) * mmproj->vision.out_width * sizeof(float);
    return (mr_gallery_needs){encoder.vram,
                              mmproj->decoded_bytes + encoder.ram + (uint64_t)tokens * TOKEN_BYTES + vectors};
}

moraine_status mr_gallery_open(mr_gallery *gallery, const moraine_model *model,
                               const moraine_request *request, moraine_token *tokens, moraine_error *error) {
    if (request->picture_count == 0)
        return MORAINE_OK;
    gallery->insets = calloc(request->picture_count, sizeof *gallery->insets);
    gallery->pictures = calloc(request->picture_count, sizeof(moraine_picture *));
    if (!gallery->insets || !gallery->pictures)
        return mr_fail_memory(error, "a request");
    for (const mr_inset *last = NULL; gallery->count < request->picture_count;
         last = &gallery->insets[gallery->count++]) {
        const moraine_picture *picture = request->pictures[gallery->count];
        uint32_t first = last ? mr_inset_end(last) : 0;
        if (!picture || picture->model != model)
            return mr_fail(error, MORAINE_ERROR_ARGUMENT, "picture %u was not opened for this model",
                           gallery->count);
        if (!mr_picture_find(picture, tokens, (uint32_t)request->prompt_count, &first))
            return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                           "the prompt has no place for picture %u: put in each picture's tokens, in the "
                           "order of the list",
                           gallery->count);
        mr_picture_stamp(picture, tokens + first);
        gallery->insets[gallery->count] = (mr_inset){first, picture->info.rows, picture->info.columns,
                                                     .turned = mr_inset_follow(last, first)};
        gallery->pictures[gallery->count] = mr_picture_hold(picture);
    }
    return MORAINE_OK;
}

void mr_gallery_free(mr_gallery *gallery) {
    mr_gallery_drop(gallery, UINT32_MAX);
    for (uint32_t i = 0; i < gallery->count; i++)
        moraine_picture_free(gallery->pictures[i]);
    free(gallery->insets);
    free(gallery->pictures);
    *gallery = (mr_gallery){0};
}

/* ---- One picture ---- */

static void *decode(void *context) {
    mr_easel *easel = context;
    const moraine_picture_info *info = &easel->picture->info;
    mr_picture_render(&easel->picture->file,
                      (mr_extent){MR_TOKEN_SIDE * info->columns, MR_TOKEN_SIDE * info->rows}, easel->rgb,
                      &easel->outcome);
    atomic_store(&easel->decoded, true);
    return NULL;
}

static void await_pixels(mr_easel *easel) {
    if (easel->threaded)
        pthread_join(easel->thread, NULL);
    easel->threaded = false;
}

static void put_away(mr_gallery *gallery) {
    mr_easel *easel = gallery->easel;
    if (!easel)
        return;
    await_pixels(easel);
    mr_encoding_end(&easel->encoding);
    free(easel->encoding.vectors);
    free(easel);
    gallery->easel = NULL;
}

static moraine_status set_up(mr_gallery *gallery, const mr_vision *vision, uint32_t index,
                             moraine_error *error) {
    const mr_inset *inset = &gallery->insets[index];
    const size_t tokens = (size_t)inset->rows * inset->columns;
    put_away(gallery);
    mr_easel *easel = gallery->easel = calloc(1, sizeof *easel + tokens * TOKEN_BYTES);
    if (!easel)
        return mr_fail_memory(error, "a picture");
    easel->index = index;
    easel->picture = gallery->pictures[index];
    easel->encoding = (mr_encoding){vision, inset->rows, inset->columns, easel->rgb,
                                    .vectors = calloc(tokens * vision->out_width, sizeof(float))};
    if (!easel->encoding.vectors) {
        put_away(gallery);
        return mr_fail_memory(error, "a picture");
    }
    easel->threaded = pthread_create(&easel->thread, NULL, decode, easel) == 0;
    if (!easel->threaded)
        decode(easel);
    return MORAINE_OK;
}

static moraine_status encode(moraine_engine *engine, mr_easel *easel, moraine_error *error) {
    await_pixels(easel);
    if (easel->outcome.status != MORAINE_OK)
        return mr_fail(error, easel->outcome.status, "%s", easel->outcome.message);
    const double deadline = mr_seconds() + STEP_SECONDS;
    if (!engine->plan.vision_on_gpu)
        return mr_cpu_encode(&easel->encoding, engine->level, engine->pool, deadline, error);
    moraine_status status;
    do {
        mr_engine_backend(engine);
        status = mr_gpu_encode(mr_experts_backend(engine->experts), &easel->encoding, deadline, error);
    } while (status == MORAINE_ERROR_MEMORY && mr_lanes_park_idle(&engine->lanes));
    return status;
}

/* ---- A pass's pictures ---- */

/* The first that lacks its vectors, or their count. */
static uint32_t first_missing(const mr_gallery *gallery, uint32_t from, uint32_t to) {
    for (uint32_t i = 0; i < gallery->count && gallery->insets[i].first < to; i++)
        if (mr_inset_end(&gallery->insets[i]) > from && !gallery->insets[i].vectors)
            return i;
    return gallery->count;
}

bool mr_gallery_is_ready(const mr_gallery *gallery, uint32_t from, uint32_t to) {
    return first_missing(gallery, from, to) == gallery->count;
}

moraine_status mr_gallery_prepare(mr_gallery *gallery, moraine_engine *engine, uint32_t from, uint32_t to,
                                  bool hurried, moraine_error *error) {
    const uint32_t index = first_missing(gallery, from, to);
    if (!gallery->easel || gallery->easel->index != index)
        MR_TRY(set_up(gallery, &engine->model->files->mmproj->vision, index, error));
    mr_easel *easel = gallery->easel;
    if (hurried && !atomic_load(&easel->decoded))
        return MORAINE_OK;
    MR_TRY(encode(engine, easel, error));
    if (easel->encoding.done) {
        gallery->insets[index].vectors = easel->encoding.vectors;
        gallery->encoded++;
        easel->encoding.vectors = NULL;
        put_away(gallery);
    }
    return MORAINE_OK;
}

void mr_gallery_drop(mr_gallery *gallery, uint32_t position) {
    for (uint32_t i = 0; i < gallery->count && mr_inset_end(&gallery->insets[i]) <= position; i++) {
        free(gallery->insets[i].vectors);
        gallery->insets[i].vectors = NULL;
        if (gallery->easel && gallery->easel->index == i)
            put_away(gallery);
    }
}
