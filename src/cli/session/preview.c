/* Gets stand-ins for a release or a repository, and has the loader check them. */
#include "cli/session/preview.h"

#include "cli/io/console.h"
#include "cli/io/signals.h"
#include "cli/session/session.h"
#include "hub/tables.h"

enum { MAX_COMPANION_TRIALS = 4 };

static bool on_progress(void *user, const char *stage, uint64_t done, uint64_t total) {
    (void)user, (void)stage, (void)done, (void)total;
    return !mr_interrupted();
}

static void on_notice(void *user, const char *message) {
    (void)user;
    mr_console_note("moraine: %s", message);
}

static const moraine_options callbacks = {.progress = on_progress, .notice = on_notice};

static moraine_status fetch_all(mr_preview *p, const mr_hub_source *source, moraine_error *error) {
    mr_console_note("Reading the headers of %s", p->release.files[0].path);
    for (size_t i = 0; i < p->release.file_count; i++)
        MR_TRY(mr_stand_in_fetch(&p->stand_ins, &p->release.files[i], source, &callbacks,
                                 i ? &(mr_path){""} : &p->stand_ins.model, error));
    return MORAINE_OK;
}

moraine_status mr_preview_release(mr_preview *p, const mr_release *release, const mr_settings *settings,
                                  moraine_error *error) {
    p->release = *release;
    mr_signals_catch();
    if (release->expert_bytes) {
        bool exact;
        MR_TRY(mr_tables_write(release, &p->stand_ins, &exact, error));
        mr_console_note("moraine: %s is not downloaded; this plan is from %s", release->name,
                        exact ? "its tensor table" : "a like release's tensor table, scaled to its sizes");
        return MORAINE_OK;
    }
    mr_hub_source source;
    MR_TRY(mr_models_source(settings, &source, error));
    return fetch_all(p, &source, error);
}

static moraine_status attach(moraine_model *model, mr_companion kind, const char *path,
                             moraine_error *error) {
    return kind == MR_COMPANION_MTP
               ? moraine_model_add_draft(model, path, error)
               : moraine_model_add_vision(
                     model, &(moraine_vision){.size = sizeof(moraine_vision), .path = path}, error);
}

/* Adds the best file that the loader accepts. */
static moraine_status add_companion(mr_preview *p, moraine_model *model, mr_companion kind,
                                    const mr_hub_source *source, moraine_error *error) {
    mr_path *path = kind == MR_COMPANION_MTP ? &p->stand_ins.mtp : &p->stand_ins.vision;
    const mr_hub_file *file = NULL;
    for (int trial = 0; trial < MAX_COMPANION_TRIALS; trial++) {
        if (!(file = mr_repository_next_companion(&p->repository, &p->release, kind, file)))
            break;
        MR_TRY(mr_stand_in_fetch(&p->stand_ins, file, source, &callbacks, path, error));
        moraine_error cause;
        if (attach(model, kind, path->text, &cause) == MORAINE_OK) {
            p->files[p->release.file_count++] = *file;
            return MORAINE_OK;
        }
        mr_stand_in_discard(path);
        mr_stand_ins_shorten(&p->stand_ins, &cause);
        mr_console_note("moraine: leaving out %s: %s", file->path, cause.message);
    }
    mr_console_note("moraine: %s has no %s for this model: %s names one from elsewhere", p->choice.repository,
                    kind == MR_COMPANION_MTP ? "MTP layer" : "vision encoder",
                    kind == MR_COMPANION_MTP ? "--mtp" : "--mmproj");
    return MORAINE_OK;
}

moraine_status mr_preview_repository(mr_preview *p, const mr_settings *settings, moraine_error *error) {
    mr_hub_source source;
    MR_TRY(mr_repository_parse(settings->hf_repo, settings->hf_file, &p->choice, error));
    MR_TRY(mr_models_source(settings, &source, error));
    mr_signals_catch();
    MR_TRY(mr_repository_list(&p->choice, &source, &callbacks, &p->repository, error));
    p->release =
        (mr_release){.name = p->choice.name, .summary = "", .licence = p->licence, .files = p->files};
    MR_TRY(mr_repository_find_model(&p->repository, &p->choice, p->files, &p->release.file_count, error));
    MR_TRY(fetch_all(p, &source, error));
    mr_stand_ins_licence(&p->stand_ins, p->licence, sizeof p->licence);

    moraine_model *model;
    moraine_status status = moraine_model_open(p->stand_ins.model.text, &model, error);
    if (status == MORAINE_OK) { /* its own files may hold either */
        attach(model, MR_COMPANION_MTP, NULL, NULL);
        attach(model, MR_COMPANION_VISION, NULL, NULL);
    }
    if (status == MORAINE_OK && !moraine_model_describe(model)->draft_path)
        status = add_companion(p, model, MR_COMPANION_MTP, &source, error);
    if (status == MORAINE_OK && !moraine_model_describe(model)->vision_path)
        status = add_companion(p, model, MR_COMPANION_VISION, &source, error);
    moraine_model_close(model);
    if (status != MORAINE_OK)
        mr_stand_ins_shorten(&p->stand_ins, error);
    return status;
}

moraine_status mr_preview_open_model(const mr_preview *p, const mr_settings *settings, mr_command_id command,
                                     moraine_model **model, moraine_error *error) {
    mr_settings own = *settings;
    own.model = p->stand_ins.model.text;
    if (!own.mtp && p->stand_ins.mtp.text[0])
        own.mtp = p->stand_ins.mtp.text;
    if (!own.mmproj && p->stand_ins.vision.text[0])
        own.mmproj = p->stand_ins.vision.text;
    const moraine_status status = mr_session_open_model(&own, command, model, error);
    if (status != MORAINE_OK)
        mr_stand_ins_shorten(&p->stand_ins, error);
    return status;
}

void mr_preview_close(mr_preview *p) {
    mr_stand_ins_remove(&p->stand_ins);
    mr_repository_free(&p->repository);
}
