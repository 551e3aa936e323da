/* Encoding a job's pictures in time slices, on the CPU or the first GPU. */
#include "engine/job_pictures.h"

#include "backend/cpu/encoder.h"
#include "backend/gpu/encoder.h"
#include "engine/engine.h"
#include "engine/picture.h"
#include "model/mmproj.h"

#include <stdlib.h>

/* The encoder overshoots these by a block or a layer. A new request waits for the first, and decoding jobs
 * for the second. */
#define STEP_SECONDS 0.2
#define HURRIED_STEP_SECONDS 0.15

enum { OVERTAKING_RATIO = 4 };

typedef struct mr_encode_task {
    uint32_t index;
    mr_decode_task *decoding;
    mr_encoding encoding;
} mr_encode_task;

moraine_status mr_job_pictures_open(mr_job_pictures *set, const moraine_model *model,
                                    const moraine_request *request, moraine_token *tokens,
                                    moraine_error *error) {
    if (request->picture_count == 0)
        return MORAINE_OK;
    set->spans = calloc(request->picture_count, sizeof *set->spans);
    set->pictures = calloc(request->picture_count, sizeof(moraine_picture *));
    if (!set->spans || !set->pictures)
        return mr_fail_memory(error, "a request");
    for (const mr_picture_span *last = NULL; set->count < request->picture_count;
         last = &set->spans[set->count++]) {
        const moraine_picture *picture = request->pictures[set->count];
        uint32_t first = last ? mr_picture_span_end(last) : 0;
        if (!picture || picture->model != model)
            return mr_fail(error, MORAINE_ERROR_ARGUMENT, "image %u was not opened for this model",
                           set->count);
        if (!mr_picture_find(picture, tokens, (uint32_t)request->prompt_count, &first))
            return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                           "the prompt has no place for image %u: put in each image's tokens, in the "
                           "order of the list",
                           set->count);
        mr_picture_stamp(picture, tokens + first);
        set->spans[set->count] = (mr_picture_span){first, picture->info.rows, picture->info.columns,
                                                   .rope_position = mr_rope_position_after(last, first)};
        set->pictures[set->count] = mr_picture_hold(picture);
    }
    return MORAINE_OK;
}

void mr_job_pictures_free(mr_job_pictures *set) {
    mr_job_pictures_drop(set, UINT32_MAX);
    for (uint32_t i = 0; i < set->count; i++)
        moraine_picture_free(set->pictures[i]);
    free(set->spans);
    free(set->pictures);
    *set = (mr_job_pictures){0};
}

/* ---- One picture ---- */

static void end_task(mr_job_pictures *set) {
    mr_encode_task *task = set->task;
    if (!task)
        return;
    mr_encoding_end(&task->encoding);
    mr_decode_task_free(task->decoding);
    free(task->encoding.vectors);
    free(task);
    set->task = NULL;
}

static moraine_status start_task(mr_job_pictures *set, const mr_vision *vision, uint32_t index,
                                 moraine_error *error) {
    const mr_picture_span *span = &set->spans[index];
    const size_t tokens = (size_t)span->rows * span->columns;
    end_task(set);
    mr_encode_task *task = set->task = calloc(1, sizeof *task);
    if (!task)
        return mr_fail_memory(error, "an image");
    task->index = index;
    task->encoding = (mr_encoding){vision, span->rows, span->columns,
                                   .vectors = calloc(tokens * vision->output_size, sizeof(float))};
    const moraine_status status = task->encoding.vectors
                                      ? mr_decode_task_start(set->pictures[index], &task->decoding, error)
                                      : mr_fail_memory(error, "an image");
    if (status != MORAINE_OK)
        end_task(set);
    return status;
}

static moraine_status encode(moraine_engine *engine, mr_encode_task *task, bool hurried,
                             moraine_error *error) {
    MR_TRY(mr_decode_task_pixels(task->decoding, &task->encoding.rgb, error));
    const double deadline = mr_seconds() + (hurried ? HURRIED_STEP_SECONDS : STEP_SECONDS);
    if (!engine->plan.vision_on_gpu)
        return mr_cpu_encode(&task->encoding, engine->level, engine->pool, deadline, error);
    moraine_status status;
    do {
        mr_backend *first = mr_experts_backend(mr_gpus_experts(&engine->gpus, 0));
        status = mr_gpu_encode(first, &task->encoding, deadline, error);
    } while (status == MORAINE_ERROR_MEMORY && mr_slots_evict_idle(&engine->slots));
    return status;
}

/* ---- A pass's pictures ---- */

/* The first that lacks its vectors, or their count. */
static uint32_t first_missing(const mr_job_pictures *set, uint32_t from, uint32_t to) {
    for (uint32_t i = 0; i < set->count && set->spans[i].first < to; i++)
        if (mr_picture_span_end(&set->spans[i]) > from && !set->spans[i].vectors)
            return i;
    return set->count;
}

bool mr_job_pictures_are_ready(const mr_job_pictures *set, uint32_t from, uint32_t to) {
    return first_missing(set, from, to) == set->count;
}

bool mr_job_pictures_is_decoding(const mr_job_pictures *set) {
    return set->task && !mr_decode_task_is_done(set->task->decoding);
}

moraine_status mr_job_pictures_prepare(mr_job_pictures *set, moraine_engine *engine, uint32_t from,
                                       uint32_t to, bool hurried, moraine_error *error) {
    const uint32_t index = first_missing(set, from, to);
    if (!set->task || set->task->index != index)
        MR_TRY(start_task(set, &engine->model->files->mmproj->vision, index, error));
    mr_encode_task *task = set->task;
    if (mr_job_pictures_is_decoding(set))
        return MORAINE_OK;
    MR_TRY(encode(engine, task, hurried, error));
    if (task->encoding.done) {
        set->spans[index].vectors = task->encoding.vectors;
        set->encoded++;
        set->overtaken = false;
        task->encoding.vectors = NULL;
        end_task(set);
    }
    return MORAINE_OK;
}

void mr_job_pictures_drop(mr_job_pictures *set, uint32_t position) {
    for (uint32_t i = 0; i < set->count && mr_picture_span_end(&set->spans[i]) <= position; i++) {
        free(set->spans[i].vectors);
        set->spans[i].vectors = NULL;
        if (set->task && set->task->index == i)
            end_task(set);
    }
}

/* ---- Overtaking ---- */

typedef struct workload {
    uint64_t tokens, pixels;
} workload;

static workload workload_from(const mr_job_pictures *set, uint32_t position) {
    workload sum = {0};
    for (uint32_t i = set->count; i-- > 0 && mr_picture_span_end(&set->spans[i]) > position;) {
        const moraine_picture_info *info = &set->pictures[i]->info;
        sum.tokens += (uint64_t)info->rows * info->columns;
        sum.pixels += (uint64_t)info->width * info->height;
    }
    return sum;
}

bool mr_job_pictures_overtake(mr_job_pictures *set, uint32_t position, mr_job_pictures *oldest,
                              uint32_t its_position) {
    if (!set->overtaking && !oldest->overtaken && (!oldest->task || mr_job_pictures_is_decoding(oldest))) {
        const workload own = workload_from(set, position), other = workload_from(oldest, its_position);
        oldest->overtaken = set->overtaking =
            own.tokens <= set->pictures[0]->model->info.picture_tokens &&
            (own.pixels <= other.pixels / OVERTAKING_RATIO || own.tokens <= other.tokens / OVERTAKING_RATIO);
    }
    if (set->overtaking)
        end_task(oldest);
    return set->overtaking;
}
