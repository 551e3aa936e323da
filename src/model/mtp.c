/* Finds a model's MTP layer, loads it and adds it to the weights. */
#include "model/mtp.h"

#include "model/bind.h"
#include "model/builtin.h"
#include "model/hparams.h"
#include "model/nearby.h"

#include <stdlib.h>

void mr_mtp_free(mr_mtp *mtp) {
    if (!mtp)
        return;
    mr_bind_release(mtp->storage);
    mr_gguf_close(mtp->gguf);
    free(mtp);
}

static const mr_gguf *files_of(const mr_model *model, const mr_mtp *mtp) {
    return mtp->gguf ? mtp->gguf : model->gguf;
}

static moraine_status fill(const mr_model *model, mr_mtp *mtp, moraine_error *error) {
    const mr_gguf *gguf = files_of(model, mtp);
    MR_TRY(mr_hparams_check_mtp(model, gguf, &mtp->experts, error));
    MR_TRY(mr_bind_mtp(model, gguf, mtp, error));
    return mr_gguf_fingerprint(gguf, &mtp->fingerprint, error);
}

/* Takes over `gguf`, which is NULL for the model's own files. MORAINE_ERROR_ARGUMENT means that it holds no
 * MTP layer for this model. */
static moraine_status load(const mr_model *model, mr_gguf *gguf, mr_mtp **mtp, moraine_error *error) {
    mr_mtp *made = calloc(1, sizeof *made);
    if (!made) {
        mr_gguf_close(gguf);
        return mr_fail_memory(error, "the MTP layer");
    }
    made->gguf = gguf;
    moraine_status status = fill(model, made, error);
    if (status == MORAINE_OK)
        *mtp = made;
    else
        mr_mtp_free(made);
    return status;
}

static moraine_status load_file(const mr_model *model, const char *path, mr_mtp **mtp, moraine_error *error) {
    if (mr_is_folder(path))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "%s is a folder: give the MTP layer's file, whose name starts with mtp-", path);
    mr_gguf *gguf;
    MR_TRY(mr_gguf_open(path, &gguf, error));
    return load(model, gguf, mtp, error);
}

static moraine_status check(const mr_model *model, mr_gguf *gguf, moraine_error *error) {
    mr_mtp trial = {.gguf = gguf};
    const moraine_status status = fill(model, &trial, error);
    mr_bind_release(trial.storage);
    return status;
}

static moraine_status find(mr_model *model, mr_mtp **mtp, moraine_error *error) {
    static const mr_nearby_kind kind = {"MTP layer", "--mtp", mr_gguf_is_mtp_name, MR_ROLE_MTP, check, true};
    if (model->built_in) {
        mr_gguf *gguf;
        MR_TRY(mr_builtin_open_mtp(&gguf, error));
        return load(model, gguf, mtp, error);
    }
    if (mr_hparams_count_blocks(model->gguf, "blk.") > model->weights.dims.layers)
        return load(model, NULL, mtp, error);
    mr_path path;
    MR_TRY(mr_nearby_find(model, &kind, &path, error));
    return path.text[0] ? load_file(model, path.text, mtp, error) : MORAINE_OK;
}

moraine_status mr_model_add_mtp(mr_model *model, const char *path, moraine_error *error) {
    mr_mtp *mtp = NULL;
    if (path)
        MR_TRY(load_file(model, path, &mtp, error));
    else if (!model->mtp)
        MR_TRY(find(model, &mtp, error));
    if (!mtp)
        return MORAINE_OK;

    mr_mtp_free(model->mtp);
    model->mtp = mtp;
    model->mtp_path = mr_gguf_path(files_of(model, mtp));
    model->mtp_fingerprint = mtp->fingerprint;
    mr_weights *weights = &model->weights;
    weights->dims.mtp_layers = 1;
    weights->dims.mtp_experts = mtp->experts;
    weights->layers[weights->dims.layers] = mtp->layer;
    weights->mtp = mtp->weights;
    return MORAINE_OK;
}
