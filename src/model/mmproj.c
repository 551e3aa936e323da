/* Reads and checks a vision encoder's hyperparameters, and loads its file (mmproj). */
#include "model/mmproj.h"

#include "model/bind.h"
#include "model/builtin.h"
#include "model/hparams.h"
#include "model/nearby.h"

#include <stdlib.h>

#define KEY(name) "clip.vision." name
#define OTHER_FILE ": use the mmproj file that was published for this model"

enum { MAX_LAYERS = 256, MAX_WIDTH = 16384, MAX_TABLE_SIDE = 256 };

static moraine_status get_size(const mr_gguf *gguf, const char *key, int64_t min, int64_t max, uint32_t *size,
                               moraine_error *error) {
    int64_t value = 0;
    MR_TRY(mr_gguf_get_integer(gguf, key, min, max, &value, error));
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
    MR_TRY(get_size(gguf, KEY("projection_dim"), 1, UINT32_MAX, &v->output_size, error));
    if (v->output_size != model->weights.dims.hidden_size)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "%s is the vision encoder of another model: its " KEY(
                           "projection_dim") " is %u, not %u" OTHER_FILE,
                       path, v->output_size, model->weights.dims.hidden_size);
    return MORAINE_OK;
}

static moraine_status read_sizes(const mr_gguf *gguf, mr_vision *v, moraine_error *error) {
    uint32_t fixed, table_pixels;
    MR_TRY(get_size(gguf, KEY("patch_size"), MR_PATCH_SIDE, MR_PATCH_SIDE, &fixed, error));
    MR_TRY(get_size(gguf, KEY("spatial_merge_size"), 2, 2, &fixed, error));
    MR_TRY(get_size(gguf, KEY("block_count"), 1, MAX_LAYERS, &v->layer_count, error));
    MR_TRY(get_size(gguf, KEY("embedding_length"), 1, MAX_WIDTH, &v->hidden_size, error));
    MR_TRY(get_size(gguf, KEY("feed_forward_length"), 1, MAX_WIDTH, &v->mlp_size, error));
    MR_TRY(get_size(gguf, KEY("attention.head_count"), 1, v->hidden_size, &v->heads, error));
    MR_TRY(get_size(gguf, KEY("image_size"), MR_PATCH_SIDE, (int64_t)MR_PATCH_SIDE * MAX_TABLE_SIDE,
                    &table_pixels, error));
    MR_TRY(mr_gguf_get_float(gguf, KEY("attention.layer_norm_epsilon"), &v->epsilon, error));
    v->table_side = table_pixels / MR_PATCH_SIDE;
    v->head = v->hidden_size / v->heads;
    if (v->hidden_size % 16 || v->hidden_size % v->heads || v->head % 8 || v->head > MR_MAX_VISION_HEAD ||
        v->epsilon <= 0)
        return mr_fail(error, MORAINE_ERROR_UNSUPPORTED,
                       "%s has %u heads in a width of %u and an epsilon of %g. Moraine needs a width in "
                       "multiples of 16, heads "
                       "in multiples of 8 up to %d, and a positive epsilon" OTHER_FILE,
                       mr_gguf_path(gguf), v->heads, v->hidden_size, v->epsilon, MR_MAX_VISION_HEAD);
    return MORAINE_OK;
}

/* Keys that no shape shows, with which llama.cpp would compute another encoder. */
static moraine_status check_constants(const mr_gguf *gguf, const mr_vision *v, moraine_error *error) {
    MR_TRY(mr_gguf_expect(gguf, "clip.has_vision_encoder", true, error));
    MR_TRY(mr_gguf_expect(gguf, "clip.use_gelu", true, error));
    MR_TRY(mr_gguf_expect(gguf, "clip.use_silu", false, error));
    MR_TRY(mr_gguf_expect(gguf, KEY("is_deepstack_layers"), false, error));
    MR_TRY(mr_gguf_expect(gguf, KEY("attention.head_count_kv"), (float)v->heads, error));
    MR_TRY(mr_gguf_expect(gguf, KEY("attention.head_dim"), (float)v->head, error));
    /* The encoder takes a pixel's values from -1 to 1, which is a mean and a deviation of one half. */
    static const char *const halves[] = {KEY("image_mean"), KEY("image_std")};
    for (size_t i = 0; i < MR_COUNT(halves); i++) {
        float channels[3];
        MR_TRY(mr_gguf_get_floats(gguf, halves[i], MR_COUNT(channels), channels, error));
        MR_TRY(mr_gguf_expect(gguf, halves[i], 0.5F, error));
    }
    return MORAINE_OK;
}

static moraine_status check_blocks(const mr_gguf *gguf, const mr_vision *v, moraine_error *error) {
    const uint32_t stored = mr_hparams_count_blocks(gguf, "v.blk.");
    if (stored != v->layer_count)
        return mr_fail(
            error, MORAINE_ERROR_FORMAT,
            "%s: " KEY("block_count") " is %u, but the file has the tensors of %u layers" OTHER_FILE,
            mr_gguf_path(gguf), v->layer_count, stored);
    return MORAINE_OK;
}

static moraine_status fill(const mr_model *model, mr_mmproj *mmproj, moraine_error *error) {
    mr_vision *v = &mmproj->vision;
    MR_TRY(check_kind(model, mmproj->gguf, v, error));
    MR_TRY(mr_hparams_check_pictures(model->gguf, error));
    MR_TRY(read_sizes(mmproj->gguf, v, error));
    MR_TRY(check_constants(mmproj->gguf, v, error));
    MR_TRY(check_blocks(mmproj->gguf, v, error));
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

static moraine_status check(const mr_model *model, mr_gguf *gguf, moraine_error *error) {
    mr_mmproj trial = {.gguf = gguf};
    const moraine_status status = fill(model, &trial, error);
    mr_bind_release(trial.storage);
    free(trial.vision.layers);
    return status;
}

moraine_status mr_mmproj_open(mr_model *model, const char *path, mr_mmproj **mmproj, moraine_error *error) {
    static const mr_nearby_kind kind = {"vision encoder", "--mmproj", mr_gguf_is_vision_name,
                                        MR_ROLE_VISION,   check,      false};
    *mmproj = NULL;
    if (path || model->built_in)
        return load(model, path, mmproj, error);
    mr_path found;
    MR_TRY(mr_nearby_find(model, &kind, &found, error));
    return found.text[0] ? load(model, found.text, mmproj, error) : MORAINE_OK;
}
