/* moraine_model: the opened files and their tokenizer. */
#include "engine/model.h"
#include "base/abi.h"
#include "engine/picture.h"
#include "format/gguf.h"
#include "model/control_vectors.h"
#include "model/hparams.h"
#include "model/strata_files.h"
#include "model/yarn.h"
#include "sampling/params.h"

#include <stdlib.h>
#include <string.h>

/* Leaves `*copy` NULL if the file lacks the key. */
static moraine_status copy_text(const mr_gguf *gguf, const char *key, char **copy, moraine_error *error) {
    if (!mr_gguf_has(gguf, key))
        return MORAINE_OK;
    mr_text text;
    MR_TRY(mr_gguf_get_text(gguf, key, &text, error));
    if (!(*copy = calloc(text.length + 1, 1)))
        return mr_fail_memory(error, key);
    memcpy(*copy, text.data, text.length);
    return MORAINE_OK;
}

static moraine_status load(moraine_model *model, const char *path, moraine_error *error) {
    MR_TRY(mr_model_open(path, &model->files, error));
    const mr_gguf *gguf = model->files->gguf;
    MR_TRY(mr_tokenizer_new(gguf, &model->tokenizer, error));
    MR_TRY(copy_text(gguf, "general.name", &model->name, error));
    MR_TRY(copy_text(gguf, "tokenizer.chat_template", &model->chat_template, error));
    MR_TRY(mr_sampling_note_unused(model->files, error));
    for (int thinking = 0; thinking < 2; thinking++) {
        model->recommended[thinking] = (moraine_sampling)MORAINE_SAMPLING_INIT;
        mr_sampling_recommend(gguf, thinking, &model->recommended[thinking]);
    }

    const mr_dims *dims = &model->files->weights.dims;
    model->info = (moraine_model_info){
        .name = model->name ? model->name : mr_gguf_path(gguf),
        .architecture = mr_arch_describe(dims->arch)->name,
        .chat_template = model->chat_template,
        .vocabulary = dims->vocabulary,
        .context_length = dims->context,
        .layers = dims->layers,
        .experts_per_layer = dims->experts,
        .experts_used = dims->experts_used,
        .file_bytes = model->files->file_bytes,
        .path = path ? mr_gguf_path(gguf) : NULL,
    };
    return MORAINE_OK;
}

moraine_status moraine_model_open(const char *path, moraine_model **model, moraine_error *error) {
    *model = calloc(1, sizeof **model);
    if (!*model)
        return mr_fail_memory(error, "the model");
    moraine_status status = load(*model, path, error);
    if (status != MORAINE_OK) {
        moraine_model_close(*model);
        *model = NULL;
    }
    return status;
}

moraine_status moraine_model_add_draft(moraine_model *model, const char *path, moraine_error *error) {
    MR_TRY(mr_model_add_mtp(model->files, path, error));
    model->info.draft_path = model->files->mtp_path;
    return MORAINE_OK;
}

moraine_status moraine_model_steer(moraine_model *model, const moraine_steering *steering,
                                   moraine_error *error) {
    moraine_steering own = MORAINE_STEERING_INIT;
    MR_TRY(mr_sized_read(&own, steering, "moraine_steering", error));
    return mr_model_steer(model->files, &own, error);
}

moraine_status moraine_model_scale_rope(moraine_model *model, const moraine_rope_scaling *scaling,
                                        moraine_error *error) {
    moraine_rope_scaling own = MORAINE_ROPE_SCALING_INIT;
    MR_TRY(mr_sized_read(&own, scaling, "moraine_rope_scaling", error));
    MR_TRY(mr_model_scale_rope(model->files, &own, error));
    model->info.context_length = model->files->weights.dims.context;
    return MORAINE_OK;
}

moraine_status moraine_model_add_expert_profile(moraine_model *model, const char *path,
                                                moraine_error *error) {
    return mr_model_add_expert_profile(model->files, path, error);
}

moraine_status moraine_model_add_draft_vocabulary(moraine_model *model, const char *path,
                                                  moraine_error *error) {
    return mr_model_add_draft_vocabulary(model->files, path, error);
}

const char *moraine_model_notice(const moraine_model *model, size_t index) {
    return mr_model_notice(model->files, index);
}

void moraine_model_close(moraine_model *model) {
    if (!model)
        return;
    mr_vision_state_free(model->vision);
    free(model->name);
    free(model->chat_template);
    if (model->tokenizer)
        mr_tokenizer_free(model->tokenizer);
    mr_model_close(model->files);
    free(model);
}

const moraine_model_info *moraine_model_describe(const moraine_model *model) {
    return &model->info;
}

moraine_status moraine_tokenize(const moraine_model *model, const char *text, size_t length, bool special,
                                moraine_tokens *tokens, moraine_error *error) {
    return mr_tokenizer_encode(model->tokenizer, text, length, special, tokens, error);
}

moraine_status moraine_tokenize_within(const moraine_model *model, const char *text, size_t length,
                                       bool special, size_t limit, moraine_tokens *tokens,
                                       moraine_error *error) {
    return mr_tokenizer_encode_within(model->tokenizer, text, length, special, limit, tokens, error);
}

const char *moraine_token_text(const moraine_model *model, moraine_token token, size_t *length) {
    return mr_tokenizer_text(model->tokenizer, token, length);
}

moraine_token moraine_token_find(const moraine_model *model, const char *spelling) {
    return mr_tokenizer_find(model->tokenizer, spelling);
}

void moraine_sampling_recommend(const moraine_model *model, bool thinking, moraine_sampling *sampling) {
    moraine_sampling own = MORAINE_SAMPLING_INIT;
    mr_sized_copy(&own, sampling);
    const uint64_t seed = own.seed;
    own = model->recommended[thinking];
    own.seed = seed;
    mr_sized_copy(sampling, &own);
}
