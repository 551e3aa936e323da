/* Opens and closes a model, and keeps the notices about its files. */
#include "model/model.h"

#include "model/bind.h"
#include "model/builtin.h"
#include "model/hparams.h"
#include "model/mtp.h"
#include "model/yarn.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static moraine_status load(mr_model *model, const char *path, moraine_error *error) {
    MR_TRY(path ? mr_gguf_open(path, &model->gguf, error) : mr_builtin_open(&model->gguf, error));
    model->built_in = !path;
    MR_TRY(mr_hparams_read(model, error));
    MR_TRY(mr_model_scale_rope(model, &(moraine_rope_scaling)MORAINE_ROPE_SCALING_INIT, error));
    MR_TRY(mr_bind_weights(model, error));
    model->file_bytes = mr_gguf_bytes(model->gguf);
    return mr_gguf_fingerprint(model->gguf, &model->fingerprint, error);
}

moraine_status mr_model_open(const char *path, mr_model **model, moraine_error *error) {
    *model = calloc(1, sizeof **model);
    if (!*model)
        return mr_fail_memory(error, "the model");
    moraine_status status = load(*model, path, error);
    if (status != MORAINE_OK) {
        mr_model_close(*model);
        *model = NULL;
    }
    return status;
}

moraine_status mr_model_add_notice(mr_model *model, moraine_error *error, const char *format, ...) {
    char notice[2 * sizeof error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(notice, sizeof notice, format, arguments);
    va_end(arguments);
    mr_buffer_append(&model->notices, (mr_text){notice, strlen(notice) + 1});
    return model->notices.failed ? mr_fail_memory(error, "a notice") : MORAINE_OK;
}

const char *mr_model_notice(const mr_model *model, size_t index) {
    for (size_t at = 0; at < model->notices.length; at += strlen(model->notices.data + at) + 1)
        if (index-- == 0)
            return model->notices.data + at;
    return NULL;
}

uint64_t mr_model_variant(const mr_model *model) {
    return model->steering_fingerprint ^ mr_yarn_fingerprint(&model->weights.dims.yarn);
}

void mr_model_close(mr_model *model) {
    if (!model)
        return;
    mr_mtp_free(model->mtp);
    mr_mmproj_close(model->mmproj);
    mr_bind_release(model->storage);
    mr_buffer_free(&model->notices);
    free(model->steering);
    free(model->expert_probabilities);
    free(model->draft_vocab);
    free(model->weights.layers);
    mr_gguf_close(model->gguf);
    free(model);
}
