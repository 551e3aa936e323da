#include "model/mmproj.h"

#include "base/path.h"
#include "model/bind.h"
#include "model/builtin.h"
#include "model/hyper.h"

#include <stdlib.h>

#define KEY(name) "clip.vision." name
#define OTHER_FILE ": use the mmproj file that was published for this model"

enum { MOST_LAYERS = 256, MOST_WIDTH = 16384, MOST_TABLE_SIDE = 256 };

/* ---- One file ---- */

static moraine_status get_size(const mr_gguf *gguf, const char *key, int64_t least, int64_t most,
                               uint32_t *size, moraine_error *error) {
    int64_t value = 0;
    MR_TRY(mr_gguf_get_integer(gguf, key, least, most, &value, error));
    *size = (uint32_t)value;
    return MORAINE_OK;
}

/* MORAINE_ERROR_ARGUMENT means that it is no encoder for this model. */
static moraine_status check_kind(const mr_model *model, const mr_gguf *gguf, mr_vision *v,
                                 moraine_error *error) {
    const char *path = mr_gguf_path(gguf);
    mr_text type = {0};
    mr_gguf_get_text(gguf, "clip.projector_type", &type, NULL);
    if (!mr_text_is(type, "qwen3vl_merger"))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "%s is not a vision encoder of the type qwen3vl_merger" OTHER_FILE, path);
    MR_TRY(get_size(gguf, KEY("projection_dim"), 1, UINT32_MAX, &v->out_width, error));
    if (v->out_width != model->weights.dims.width)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "%s is the vision encoder of another model, which is %u wide, not %u" OTHER_FILE, path,
                       v->out_width, model->weights.dims.width);
    return MORAINE_OK;
}

static moraine_status read_sizes(const mr_gguf *gguf, mr_vision *v, moraine_error *error) {
    uint32_t fixed, table_pixels;
    MR_TRY(get_size(gguf, KEY("patch_size"), MR_PATCH_SIDE, MR_PATCH_SIDE, &fixed, error));
    MR_TRY(get_size(gguf, KEY("spatial_merge_size"), 2, 2, &fixed, error));
    MR_TRY(get_size(gguf, KEY("block_count"), 1, MOST_LAYERS, &v->layer_count, error));
    MR_TRY(get_size(gguf, KEY("embedding_length"), 1, MOST_WIDTH, &v->width, error));
    MR_TRY(get_size(gguf, KEY("feed_forward_length"), 1, MOST_WIDTH, &v->hidden, error));
    MR_TRY(get_size(gguf, KEY("attention.head_count"), 1, v->width, &v->heads, error));
    MR_TRY(get_size(gguf, KEY("image_size"), MR_PATCH_SIDE, (int64_t)MR_PATCH_SIDE * MOST_TABLE_SIDE,
                    &table_pixels, error));
    MR_TRY(mr_gguf_get_float(gguf, KEY("attention.layer_norm_epsilon"), &v->epsilon, error));
    v->table_side = table_pixels / MR_PATCH_SIDE;
    v->head = v->width / v->heads;
    if (v->width % 16 || v->width % v->heads || v->head % 8 || v->head > MR_MAX_VISION_HEAD ||
        v->epsilon <= 0)
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "%s has %u heads in a width of %u and an epsilon of %g. Moraine needs a width in "
                       "multiples of 16, heads "
                       "in multiples of 8 up to %d, and a positive epsilon" OTHER_FILE,
                       mr_gguf_path(gguf), v->heads, v->width, v->epsilon, MR_MAX_VISION_HEAD);
    return MORAINE_OK;
}

/* The encoder takes a pixel's values from -1 to 1, which is a mean and a deviation of one half. */
static moraine_status check_half(const mr_gguf *gguf, const char *key, moraine_error *error) {
    float channels[3];
    MR_TRY(mr_gguf_get_floats(gguf, key, MR_COUNT(channels), channels, error));
    for (size_t i = 0; i < MR_COUNT(channels); i++)
        if (channels[i] != 0.5F)
            return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                           "%s: %s has %g, and Moraine supports only 0.5" OTHER_FILE, mr_gguf_path(gguf), key,
                           channels[i]);
    return MORAINE_OK;
}

static moraine_status fill(const mr_model *model, mr_mmproj *mmproj, moraine_error *error) {
    mr_vision *v = &mmproj->vision;
    MR_TRY(check_kind(model, mmproj->gguf, v, error));
    MR_TRY(mr_hyper_check_pictures(model->gguf, error));
    MR_TRY(read_sizes(mmproj->gguf, v, error));
    MR_TRY(check_half(mmproj->gguf, KEY("image_mean"), error));
    MR_TRY(check_half(mmproj->gguf, KEY("image_std"), error));
    if (!(v->layers = calloc(v->layer_count, sizeof *v->layers)))
        return mr_fail_memory(error, "the vision encoder");
    MR_TRY(mr_bind_vision(mmproj, error));
    return mr_gguf_fingerprint(mmproj->gguf, &mmproj->fingerprint, error);
}

/* `path` is NULL for the built-in one. */
static moraine_status load(const mr_model *model, const char *path, mr_mmproj **mmproj,
                           moraine_error *error) {
    if (path && mr_is_folder(path))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "%s is a folder: give the vision encoder's file, whose name has mmproj in it", path);
    mr_mmproj *made = calloc(1, sizeof *made);
    if (!made)
        return mr_fail_memory(error, "the vision encoder");
    moraine_status status =
        path ? mr_gguf_open(path, &made->gguf, error) : mr_builtin_open_vision(&made->gguf, error);
    if (status == MORAINE_OK)
        status = fill(model, made, error);
    if (status == MORAINE_OK)
        *mmproj = made;
    else
        mr_mmproj_close(made);
    return status;
}

void mr_mmproj_close(mr_mmproj *mmproj) {
    if (!mmproj)
        return;
    mr_bind_release(mmproj->storage);
    free(mmproj->vision.layers);
    mr_gguf_close(mmproj->gguf);
    free(mmproj);
}

/* ---- Looking beside the model ---- */

typedef struct search {
    const mr_model *model;
    mr_path folder; /* ends in a separator */
    mr_mmproj *best;
    moraine_error failure; /* of a file that may be meant for this model */
} search;

/* A fine-tuned model has an encoder of its own, with the same shapes. */
static size_t likeness(const search *s, const char *name) {
    static const char prefix[] = "mmproj-";
    const char *model = mr_path_name(mr_gguf_path(s->model->gguf));
    name += strncmp(name, prefix, strlen(prefix)) ? 0 : strlen(prefix);
    size_t shared = 0;
    while (name[shared] && name[shared] == model[shared])
        shared++;
    return shared;
}

static bool is_better(const search *s, const char *name) {
    const char *best = mr_path_name(mr_gguf_path(s->best->gguf));
    return likeness(s, name) != likeness(s, best) ? likeness(s, name) > likeness(s, best)
                                                  : strcmp(name, best) < 0;
}

static moraine_status consider(void *user, const char *name, moraine_error *error) {
    (void)error;
    search *s = user;
    if (!mr_gguf_is_vision_name(name) || (s->best && !is_better(s, name)))
        return MORAINE_OK;
    mr_mmproj *found = NULL;
    moraine_error failure;
    moraine_status status = load(s->model, mr_path_of("%s%s", s->folder.text, name).text, &found, &failure);
    if (found) {
        mr_mmproj_close(s->best);
        s->best = found;
    } else if (status != MORAINE_ERROR_ARGUMENT) {
        s->failure = failure;
    }
    return MORAINE_OK;
}

moraine_status mr_mmproj_open(const mr_model *model, const char *path, mr_mmproj **mmproj,
                              moraine_error *error) {
    static const char *const places[] = {"", "../"};
    *mmproj = NULL;
    if (path || model->built_in)
        return load(model, path, mmproj, error);
    const char *own = mr_gguf_path(model->gguf);
    const int home = (int)(mr_path_name(own) - own);
    search s = {.model = model};
    for (size_t i = 0; i < MR_COUNT(places) && !s.best && s.failure.status == MORAINE_OK; i++) {
        s.folder = mr_path_of("%.*s%s%s", home, own, home ? "" : "./", places[i]);
        mr_folder_list(s.folder.text, consider, &s, NULL); /* a folder that cannot be listed offers nothing */
    }
    *mmproj = s.best;
    return s.best || s.failure.status == MORAINE_OK
               ? MORAINE_OK
               : mr_fail(error, s.failure.status, "%s", s.failure.message);
}
