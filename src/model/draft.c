/* Finds a model's draft layer and adds it. */
#include "model/draft.h"

#include "base/path.h"
#include "model/bind.h"
#include "model/builtin.h"
#include "model/hyper.h"

#include <stdio.h>
#include <stdlib.h>

enum { LONGEST_PATH = 4096 };

void mr_draft_free(mr_draft *draft) {
    if (!draft)
        return;
    mr_bind_release(draft->storage);
    mr_gguf_close(draft->gguf);
    free(draft);
}

static const mr_gguf *files_of(const mr_model *model, const mr_draft *draft) {
    return draft->gguf ? draft->gguf : model->gguf;
}

static moraine_status fill(const mr_model *model, mr_draft *draft, moraine_error *error) {
    const mr_gguf *gguf = files_of(model, draft);
    MR_TRY(mr_hyper_check_draft(model, gguf, &draft->doubled, error));
    MR_TRY(mr_bind_draft(model, gguf, draft, error));
    return mr_gguf_fingerprint(gguf, &draft->fingerprint, error);
}

/* Takes over `gguf`, which is NULL for the model's own files. MORAINE_ERROR_ARGUMENT means that it holds no
 * draft layer for this model. */
static moraine_status load(const mr_model *model, mr_gguf *gguf, mr_draft **draft, moraine_error *error) {
    mr_draft *made = calloc(1, sizeof *made);
    if (!made) {
        mr_gguf_close(gguf);
        return mr_fail_memory(error, "the draft layer");
    }
    made->gguf = gguf;
    moraine_status status = fill(model, made, error);
    if (status == MORAINE_OK)
        *draft = made;
    else
        mr_draft_free(made);
    return status;
}

static moraine_status load_file(const mr_model *model, const char *path, mr_draft **draft,
                                moraine_error *error) {
    if (mr_is_folder(path))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "%s is a folder: give the draft layer's file, whose name starts with mtp-", path);
    mr_gguf *gguf;
    MR_TRY(mr_gguf_open(path, &gguf, error));
    return load(model, gguf, draft, error);
}

/* ---- Looking beside the model ---- */

typedef struct search {
    const mr_model *model;
    char folder[LONGEST_PATH]; /* ends in a separator */
    mr_draft *best;
    moraine_error failure; /* of a file that may be meant for this model */
} search;

/* More bits make drafts no better, and take memory from the experts. */
static bool is_better(const mr_gguf *a, const mr_gguf *b) {
    if (mr_gguf_bytes(a) != mr_gguf_bytes(b))
        return mr_gguf_bytes(a) < mr_gguf_bytes(b);
    return strcmp(mr_gguf_path(a), mr_gguf_path(b)) < 0;
}

static moraine_status consider(void *user, const char *name, moraine_error *error) {
    (void)error;
    search *s = user;
    char path[LONGEST_PATH];
    if (!mr_gguf_is_draft_name(name) || snprintf(path, sizeof path, "%s%s", s->folder, name) >= LONGEST_PATH)
        return MORAINE_OK;
    mr_draft *draft = NULL;
    moraine_error failure;
    moraine_status status = load_file(s->model, path, &draft, &failure);
    if (status != MORAINE_OK && status != MORAINE_ERROR_ARGUMENT)
        s->failure = failure;
    if (draft && (!s->best || is_better(draft->gguf, s->best->gguf))) {
        mr_draft_free(s->best);
        s->best = draft;
    } else {
        mr_draft_free(draft);
    }
    return MORAINE_OK;
}

static moraine_status look_beside(const mr_model *model, mr_draft **draft, moraine_error *error) {
    static const char *const places[] = {"", "MTP/", "../MTP/"};
    const char *path = mr_gguf_path(model->gguf), *name = mr_path_name(path);
    mr_text home = name > path ? (mr_text){path, (size_t)(name - path)} : mr_text_of("./");
    search s = {.model = model};
    for (size_t i = 0; i < MR_COUNT(places) && !s.best; i++) {
        snprintf(s.folder, sizeof s.folder, "%.*s%s", (int)home.length, home.data, places[i]);
        mr_folder_list(s.folder, consider, &s, NULL); /* a folder that cannot be listed offers nothing */
    }
    *draft = s.best;
    if (!s.best && s.failure.status != MORAINE_OK)
        return mr_fail(error, s.failure.status, "%s", s.failure.message);
    return MORAINE_OK;
}

static moraine_status find(const mr_model *model, mr_draft **draft, moraine_error *error) {
    if (model->built_in) {
        mr_gguf *gguf;
        MR_TRY(mr_builtin_open_draft(&gguf, error));
        return load(model, gguf, draft, error);
    }
    char name[MR_TENSOR_NAME];
    snprintf(name, sizeof name, "blk.%u.nextn.eh_proj.weight", model->weights.dims.layers);
    return mr_gguf_tensor(model->gguf, name) ? load(model, NULL, draft, error)
                                             : look_beside(model, draft, error);
}

moraine_status mr_model_add_draft(mr_model *model, const char *path, moraine_error *error) {
    mr_draft *draft = NULL;
    if (path)
        MR_TRY(load_file(model, path, &draft, error));
    else if (!model->draft)
        MR_TRY(find(model, &draft, error));
    if (!draft)
        return MORAINE_OK;

    mr_draft_free(model->draft);
    model->draft = draft;
    model->draft_path = mr_gguf_path(files_of(model, draft));
    model->draft_fingerprint = draft->fingerprint;
    mr_weights *weights = &model->weights;
    weights->dims.draft_layers = 1;
    weights->dims.doubled_draft = draft->doubled;
    weights->layers[weights->dims.layers] = draft->layer;
    weights->draft = draft->weights;
    return MORAINE_OK;
}
