/* moraine_picture: adding the vision encoder to a model, opening and decoding pictures, and their tokens. */
#include "engine/picture.h"

#include "base/abi.h"
#include "base/sha256.h"
#include "base/work.h"
#include "engine/model.h"
#include "format/gguf.h"
#include "model/mmproj.h"

#include <pthread.h>
#include <stdlib.h>

enum {
    DEFAULT_MIN_TOKENS = 64,
    DEFAULT_MAX_TOKENS = 1024,
    MAX_TOKENS = 16384, /* this and the default minimum are Qwen's */
    VALID_KEYS = 4096,
    KEY_VERSION = 1, /* changes with anything that makes the same file give other vectors */
};

struct mr_vision_state {
    moraine_token start, pad, end;
    uint32_t min_tokens;
    pthread_mutex_t decode_lock; /* one at a time, which bounds the memory */
    pthread_mutex_t lock;        /* for the rest */
    pthread_cond_t task_ended;
    uint32_t tasks; /* whose threads have not ended */
    uint32_t valid[VALID_KEYS]
                  [MR_PICTURE_KEY_WORDS]; /* clients send all of a conversation's pictures at each turn */
};

/* ---- The model ---- */

static moraine_status read_limits(moraine_vision *own, const moraine_vision *vision, moraine_error *error) {
    MR_TRY(mr_sized_read(own, vision, "moraine_vision", error));
    if (!own->max_tokens)
        own->max_tokens = MR_MAX(own->min_tokens, DEFAULT_MAX_TOKENS);
    if (!own->min_tokens)
        own->min_tokens = MR_MIN(own->max_tokens, DEFAULT_MIN_TOKENS);
    if (own->min_tokens > own->max_tokens || own->max_tokens > MAX_TOKENS)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "an image cannot have %u to %u tokens: keep --image-min-tokens within "
                       "--image-max-tokens, and that within %d",
                       own->min_tokens, own->max_tokens, MAX_TOKENS);
    return MORAINE_OK;
}

static moraine_status new_vision_state(const moraine_model *model, uint32_t min_tokens,
                                       mr_vision_state **state, moraine_error *error) {
    const moraine_token start = mr_tokenizer_find(model->tokenizer, "<|vision_start|>"),
                        pad = mr_tokenizer_find(model->tokenizer, "<|image_pad|>"),
                        end = mr_tokenizer_find(model->tokenizer, "<|vision_end|>");
    if (start < 0 || pad < 0 || end < 0)
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "the model has no tokens for images: use it without a vision encoder");
    mr_vision_state *made = *state = calloc(1, sizeof *made);
    if (!made)
        return mr_fail_memory(error, "the vision encoder");
    made->start = start;
    made->pad = pad;
    made->end = end;
    made->min_tokens = min_tokens;
    pthread_mutex_init(&made->decode_lock, NULL);
    pthread_cond_init(&made->task_ended, NULL);
    pthread_mutex_init(&made->lock, NULL);
    return MORAINE_OK;
}

void mr_vision_state_free(mr_vision_state *state) {
    if (!state)
        return;
    pthread_mutex_lock(&state->lock);
    while (state->tasks)
        pthread_cond_wait(&state->task_ended, &state->lock);
    pthread_mutex_unlock(&state->lock);
    pthread_cond_destroy(&state->task_ended);
    pthread_mutex_destroy(&state->decode_lock);
    pthread_mutex_destroy(&state->lock);
    free(state);
}

moraine_status moraine_model_add_vision(moraine_model *model, const moraine_vision *vision,
                                        moraine_error *error) {
    moraine_vision own = MORAINE_VISION_INIT;
    mr_model *files = model->files;
    if (files->mmproj)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "the model has a vision encoder already");
    MR_TRY(read_limits(&own, vision, error));
    mr_mmproj *mmproj = NULL;
    MR_TRY(mr_mmproj_open(files, own.path, &mmproj, error));
    if (!mmproj)
        return MORAINE_OK;
    moraine_status status = new_vision_state(model, own.min_tokens, &model->vision, error);
    if (status != MORAINE_OK) {
        mr_mmproj_close(mmproj);
        return status;
    }
    mmproj->max_tokens = model->info.picture_tokens = own.max_tokens;
    files->mmproj = mmproj;
    files->hash.image_token = model->vision->pad; /* early files do not say */
    model->info.vision_path = mr_gguf_path(mmproj->gguf);
    return MORAINE_OK;
}

/* ---- Pictures ---- */

static moraine_status make_key(moraine_picture *picture, moraine_error *error) {
    const mr_mmproj *mmproj = picture->model->files->mmproj;
    const uint64_t head[] = {KEY_VERSION, mmproj->fingerprint ^ mr_gguf_mtime_hash(mmproj->gguf),
                             picture->info.rows, picture->info.columns};
    _Static_assert(sizeof picture->key == MR_SHA256_BYTES,
                   "a key is a digest, so that no client can forge another's");
    mr_sha256 *hash = mr_sha256_new();
    const bool made = hash && mr_sha256_add(hash, head, sizeof head) &&
                      mr_sha256_add(hash, picture->bytes, picture->file.size) &&
                      mr_sha256_finish(hash, (uint8_t *)picture->key);
    mr_sha256_free(hash);
    return made ? MORAINE_OK : mr_fail_memory(error, "an image");
}

static moraine_status validate(const moraine_picture *picture, uint64_t scope, moraine_error *error) {
    mr_vision_state *state = picture->model->vision;
    uint32_t key[MR_PICTURE_KEY_WORDS];
    memcpy(key, picture->key, sizeof key);
    key[0] ^= (uint32_t)scope;
    key[1] ^= (uint32_t)(scope >> 32);
    uint32_t *known = state->valid[key[0] % VALID_KEYS];
    pthread_mutex_lock(&state->lock);
    const bool seen = !memcmp(known, key, sizeof key);
    pthread_mutex_unlock(&state->lock);
    if (seen)
        return MORAINE_OK;

    MR_TRY(mr_picture_try(&picture->file, error));
    pthread_mutex_lock(&state->lock);
    memcpy(known, key, sizeof key);
    pthread_mutex_unlock(&state->lock);
    return MORAINE_OK;
}

moraine_status moraine_picture_open(const moraine_model *model, const void *bytes, size_t size,
                                    moraine_picture **picture, moraine_error *error) {
    return moraine_picture_open_scoped(model, bytes, size, &(uint64_t){0}, picture, error);
}

moraine_status moraine_picture_open_scoped(const moraine_model *model, const void *bytes, size_t size,
                                           const uint64_t *scope, moraine_picture **picture,
                                           moraine_error *error) {
    *picture = NULL;
    if (!model->vision)
        return mr_fail(
            error, MORAINE_ERROR_ARGUMENT,
            "the model has no vision encoder: name its file with --mmproj, and leave out --vision off");
    mr_picture_file file;
    MR_TRY(mr_picture_inspect(bytes, size, &file, error));
    moraine_picture *made = malloc(sizeof *made + size);
    if (!made)
        return mr_fail_memory(error, "an image");
    const mr_extent extent = mr_picture_extent(&file);
    const mr_extent grid =
        mr_picture_grid(extent, MR_TOKEN_SIDE, model->vision->min_tokens, model->info.picture_tokens);
    *made = (moraine_picture){.refs = 1,
                              .model = model,
                              .info = {extent.width, extent.height, grid.width, grid.height},
                              .file = file};
    made->file.bytes = memcpy(made->bytes, bytes, size);
    moraine_status status = make_key(made, error);
    if (status == MORAINE_OK)
        status = scope ? validate(made, *scope, error) : mr_picture_try(&made->file, error);
    if (status == MORAINE_OK)
        *picture = made;
    else
        free(made);
    return status;
}

moraine_picture *mr_picture_hold(const moraine_picture *picture) {
    moraine_picture *held = (moraine_picture *)picture;
    atomic_fetch_add(&held->refs, 1);
    return held;
}

void moraine_picture_free(moraine_picture *picture) {
    if (picture && atomic_fetch_sub(&picture->refs, 1) == 1)
        free(picture);
}

const moraine_picture_info *moraine_picture_describe(const moraine_picture *picture) {
    return &picture->info;
}

/* ---- Their pixels ---- */

struct mr_decode_task {
    moraine_picture *picture;
    atomic_uint refs; /* its thread, and whoever wants the pixels */
    atomic_bool done;
    moraine_error outcome;
    uint8_t rgb[];
};

void mr_decode_task_free(mr_decode_task *task) {
    if (!task || atomic_fetch_sub(&task->refs, 1) > 1)
        return;
    moraine_picture_free(task->picture);
    free(task);
}

static bool is_wanted(void *task) {
    return atomic_load(&((mr_decode_task *)task)->refs) > 1;
}

static void count_task(mr_vision_state *state, bool starts) {
    pthread_mutex_lock(&state->lock);
    state->tasks = starts ? state->tasks + 1 : state->tasks - 1;
    pthread_cond_signal(&state->task_ended);
    pthread_mutex_unlock(&state->lock);
}

static void *run_task(void *argument) {
    mr_decode_task *task = argument;
    const moraine_picture *picture = task->picture;
    mr_vision_state *state = picture->model->vision;
    const mr_extent extent = {MR_TOKEN_SIDE * picture->info.columns, MR_TOKEN_SIDE * picture->info.rows};
    pthread_mutex_lock(&state->decode_lock);
    mr_work_begin((mr_supervisor){.user = task, .proceed = is_wanted});
    if (is_wanted(task))
        mr_picture_render(&picture->file, extent, task->rgb, &task->outcome);
    mr_work_end();
    pthread_mutex_unlock(&state->decode_lock);
    atomic_store(&task->done, true);
    mr_decode_task_free(task);
    count_task(state, false);
    return NULL;
}

moraine_status mr_decode_task_start(const moraine_picture *picture, mr_decode_task **task,
                                    moraine_error *error) {
    const size_t tokens = (size_t)picture->info.rows * picture->info.columns;
    mr_decode_task *made = calloc(1, sizeof *made + tokens * MR_TOKEN_RGB_BYTES);
    if (!made)
        return mr_fail_memory(error, "an image");
    made->picture = mr_picture_hold(picture);
    atomic_init(&made->refs, 2);
    count_task(picture->model->vision, true);
    pthread_t thread;
    if (pthread_create(&thread, NULL, run_task, made) != 0) {
        count_task(picture->model->vision, false);
        moraine_picture_free(made->picture);
        free(made);
        return mr_fail_memory(error, "the thread that decodes an image");
    }
    pthread_detach(thread);
    *task = made;
    return MORAINE_OK;
}

bool mr_decode_task_is_done(const mr_decode_task *task) {
    return atomic_load(&task->done);
}

moraine_status mr_decode_task_pixels(const mr_decode_task *task, const uint8_t **rgb, moraine_error *error) {
    *rgb = task->rgb;
    const moraine_error *outcome = &task->outcome;
    return outcome->status == MORAINE_OK ? MORAINE_OK
                                         : mr_fail(error, outcome->status, "%s", outcome->message);
}

/* ---- Their tokens ---- */

static uint32_t count_tokens(const moraine_picture *picture) {
    return picture->info.rows * picture->info.columns;
}

moraine_status moraine_picture_tokenize(const moraine_picture *picture, moraine_tokens *tokens,
                                        moraine_error *error) {
    const mr_vision_state *state = picture->model->vision;
    const size_t before = tokens->count, last = count_tokens(picture) + 1;
    moraine_status status = MORAINE_OK;
    for (size_t i = 0; i <= last && status == MORAINE_OK; i++)
        status = moraine_tokens_append(tokens,
                                       i == 0      ? &state->start
                                       : i == last ? &state->end
                                                   : &state->pad,
                                       1, error);
    if (status != MORAINE_OK)
        tokens->count = before;
    return status;
}

bool mr_picture_find(const moraine_picture *picture, const moraine_token *tokens, uint32_t count,
                     uint32_t *at) {
    const mr_vision_state *state = picture->model->vision;
    for (uint32_t next = *at; next < count;) {
        if (tokens[next++] != state->start)
            continue;
        for (*at = next; next < count && tokens[next] == state->pad;)
            next++;
        if (next - *at == count_tokens(picture))
            return true;
    }
    return false;
}

void mr_picture_stamp(const moraine_picture *picture, moraine_token *tokens) {
    for (uint32_t i = 0; i < count_tokens(picture); i++)
        tokens[i] = -1 - (moraine_token)(picture->key[i % MR_PICTURE_KEY_WORDS] >> 1);
}
