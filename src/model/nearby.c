/* The search for an MTP layer or a vision encoder: it weighs each candidate's name, general.name and
 * folder. */
#include "model/nearby.h"

#include "base/os_disk.h"
#include "format/gguf.h"
#include "model/names.h"

#include <stdio.h>

/* The list of a release's files that `moraine pull` writes (hub/models_dir.h). */
#define RELEASE_LIST "SHA256SUMS"
#define RELEASE_HEADING "# moraine-release 1\n"

enum { MAX_BASE_MODELS = 8, LIST_LINE = 512 };

/* What a folder says about the files in it. */
typedef enum place {
    SHARED,     /* nothing: other models lie there, or may lie below it */
    REPOSITORY, /* it is above a folder that is named for a quantisation, and holds no other model */
    OWN,        /* it is the model's, and holds no other */
} place;

typedef enum evidence { AGAINST = -1, NONE, FOR } evidence;

/* Why a file is better than another in its folder: the first field that differs decides. */
typedef struct rank {
    int agreement; /* of its name and its general.name with the model */
    size_t name_length;
    uint64_t bytes;
} rank;

typedef struct search {
    mr_model *model;
    const mr_nearby_kind *kind;
    mr_model_name file_name, general_name; /* the model's */
    mr_path folder;                        /* ends in a separator */
    place place;
    mr_path *best;
    rank best_rank;
    moraine_error failure; /* of an unusable file that may be meant for this model */
} search;

/* ---- Names ---- */

static mr_model_name name_in(const mr_gguf *gguf, const char *key) {
    mr_text text = mr_text_of("");
    mr_gguf_get_text(gguf, key, &text, NULL);
    return mr_model_name_of(text);
}

static bool is_base_model(const search *s, const mr_model_name *name) {
    for (int i = 0; i < MAX_BASE_MODELS; i++) {
        char key[64];
        snprintf(key, sizeof key, "general.base_model.%d.name", i);
        const mr_model_name base = name_in(s->model->gguf, key);
        if (mr_model_name_match(name, &base) >= MR_NAME_INSIDE)
            return true;
    }
    return false;
}

/* A fine-tune may have an encoder of its own, so the name of its base model is no evidence for one. */
static evidence weigh(const search *s, const mr_model_name *name) {
    const mr_name_match by_file = mr_model_name_match(name, &s->file_name);
    const mr_name_match by_key = mr_model_name_match(name, &s->general_name);
    const mr_name_match match = MR_MAX(by_file, by_key);
    if (match == MR_NAME_STARTS)
        return FOR;
    if (match == MR_NAME_INSIDE || is_base_model(s, name))
        return s->kind->is_mtp ? FOR : NONE;
    return match == MR_NAME_DIFFERS ? AGAINST : NONE;
}

/* ---- Folders ---- */

typedef struct folder_scan {
    const mr_model_name *own;
    const char *folder;
    bool others;
} folder_scan;

static moraine_status note_model(void *user, const char *name, moraine_error *error) {
    (void)error;
    folder_scan *c = user;
    const mr_model_name found = mr_model_name_of(mr_text_of(name));
    if (!c->others && strcmp(found.words, c->own->words) != 0 && !mr_gguf_is_mtp_name(name))
        c->others = mr_gguf_role_of(mr_path_of("%s%s", c->folder, name).text) == MR_ROLE_MODEL;
    return MORAINE_OK;
}

/* Other quantisations of the same model do not count. */
static bool holds_other_models(const search *s, const char *folder) {
    folder_scan c = {&s->file_name, folder, false};
    return mr_folder_list(folder, note_model, &c, NULL) != MORAINE_OK || c.others;
}

static place place_of(const search *s, const char *model_folder, bool above) {
    if (holds_other_models(s, model_folder))
        return SHARED;
    if (!above)
        return OWN;
    /* Resolved, because the folder may be given as "." or be a link, whose ".." is its target's. */
    const bool for_quantisation =
        mr_is_quantisation_name(mr_text_of(mr_path_name(mr_path_resolve(model_folder).text)));
    return for_quantisation && !holds_other_models(s, mr_path_of("%s../", model_folder).text) ? REPOSITORY
                                                                                              : SHARED;
}

static bool lists(const char *line, const char *name) {
    const char *gap = strstr(line, "  ");
    return gap && mr_text_is((mr_text){gap + 2, strcspn(gap + 2, "\n")}, name);
}

/* A catalog may put any names together. */
static bool was_pulled_with_model(const search *s, const char *name) {
    FILE *list = fopen(mr_path_of("%s" RELEASE_LIST, s->folder.text).text, "rb");
    if (!list)
        return false;
    char line[LIST_LINE];
    bool has_model = false, has_file = false;
    const bool is_release = fgets(line, sizeof line, list) && strcmp(line, RELEASE_HEADING) == 0;
    while (is_release && fgets(line, sizeof line, list)) {
        has_model |= lists(line, mr_path_name(mr_gguf_path(s->model->gguf)));
        has_file |= lists(line, name);
    }
    fclose(list);
    return has_model && has_file;
}

/* ---- Files ---- */

/* NULL if the file belongs to the model. What speaks against it must be outweighed by both of the other
 * signs. */
static const char *reason_to_skip(const search *s, evidence by_name, evidence by_key) {
    if (by_name == AGAINST && !s->kind->is_mtp)
        return by_key == FOR && s->place == OWN ? NULL : "its name is another model's";
    if (by_key == AGAINST)
        return by_name == FOR && s->place != SHARED ? NULL : "its general.name is another model's";
    if (by_name == FOR || by_key == FOR || s->place != SHARED)
        return NULL;
    return "neither its name, its general.name nor its place shows that it is this model's";
}

static bool is_better(const search *s, rank a, const char *path) {
    const rank b = s->best_rank;
    if (!s->best->text[0])
        return true;
    if (a.agreement != b.agreement)
        return a.agreement > b.agreement;
    if (a.name_length != b.name_length)
        return a.name_length > b.name_length;
    return a.bytes != b.bytes ? a.bytes < b.bytes : strcmp(path, s->best->text) < 0;
}

static moraine_status consider(void *user, const char *name, moraine_error *error) {
    search *s = user;
    const mr_path path = mr_path_of("%s%s", s->folder.text, name);
    if (mr_gguf_is_later_shard(name) || strcmp(path.text, mr_gguf_path(s->model->gguf)) == 0 ||
        (!s->kind->is_named_so(name) && mr_gguf_role_of(path.text) != s->kind->role))
        return MORAINE_OK;
    const mr_model_name file_name = mr_model_name_of(mr_text_of(name));
    const evidence by_name = weigh(s, &file_name);
    evidence by_key = FOR; /* a file that cannot be read may be this model's */
    uint64_t bytes = 0;
    mr_gguf *gguf;
    moraine_error failure;
    moraine_status status = mr_gguf_open(path.text, &gguf, &failure);
    if (status == MORAINE_OK) {
        const mr_model_name general_name = name_in(gguf, "general.name");
        by_key = weigh(s, &general_name);
        bytes = s->kind->is_mtp ? mr_gguf_bytes(gguf) : 0;
        status = s->kind->check(s->model, gguf, &failure);
        mr_gguf_close(gguf);
    }

    const char *reason = was_pulled_with_model(s, name) ? NULL : reason_to_skip(s, by_name, by_key);
    if (status != MORAINE_OK && status != MORAINE_ERROR_ARGUMENT && !reason && !s->failure.status) {
        s->failure = failure;
        return MORAINE_OK;
    }
    if (status == MORAINE_ERROR_ARGUMENT && by_name == AGAINST) /* plainly another model's, and of no use */
        return MORAINE_OK;
    if (status != MORAINE_OK)
        return mr_model_add_notice(s->model, error, "passed over: %s", failure.message);
    if (reason)
        return mr_model_add_notice(s->model, error, "passed over the %s %s: %s. To use it, give it to %s",
                                   s->kind->what, path.text, reason, s->kind->option);
    const rank own = {by_name + by_key, by_name == FOR && !s->kind->is_mtp ? strlen(file_name.words) : 0,
                      bytes};
    if (is_better(s, own, path.text)) {
        *s->best = path;
        s->best_rank = own;
    }
    return MORAINE_OK;
}

moraine_status mr_nearby_find(mr_model *model, const mr_nearby_kind *kind, mr_path *found,
                              moraine_error *error) {
    static const struct {
        const char *path;
        bool above, mtp_only;
    } folders[] = {{"", false, false}, {"MTP/", false, true}, {"../MTP/", true, true}, {"../", true, false}};
    const char *path = mr_gguf_path(model->gguf), *name = mr_path_name(path);
    const mr_path model_folder =
        name > path ? mr_path_of("%.*s", (int)(name - path), path) : mr_path_of("./");
    search s = {.model = model,
                .kind = kind,
                .file_name = mr_model_name_of(mr_text_of(name)),
                .general_name = name_in(model->gguf, "general.name"),
                .best = found};
    found->text[0] = 0;
    /* An encoder from further away is no stand-in for the model's own that is damaged. */
    for (size_t i = 0; i < MR_COUNT(folders) && !found->text[0] && (kind->is_mtp || !s.failure.status); i++) {
        if (folders[i].mtp_only && !kind->is_mtp)
            continue;
        s.folder = mr_path_of("%s%s", model_folder.text, folders[i].path);
        s.place = place_of(&s, model_folder.text, folders[i].above);
        mr_folder_list(s.folder.text, consider, &s, NULL); /* a folder that cannot be listed offers nothing */
    }
    if (model->notices.failed)
        return mr_fail_memory(error, "a notice");
    if (!found->text[0])
        return s.failure.status ? mr_fail(error, s.failure.status, "%s", s.failure.message) : MORAINE_OK;
    if (s.failure.status)
        MR_TRY(mr_model_add_notice(model, error, "passed over: %s", s.failure.message));
    return mr_model_add_notice(model, error, "using the %s %s, found near the model", kind->what,
                               found->text);
}
