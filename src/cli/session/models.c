/* Resolves a release's name to its files, and downloads it on request. */
#include "cli/session/models.h"

#include "base/os_console.h"
#include "base/os_write.h"
#include "cli/io/console.h"
#include "cli/io/progress.h"
#include "cli/io/signals.h"
#include "cli/options/json_file.h"
#include "cli/options/paths.h"
#include "cli/options/suggest.h"
#include "cli/session/preview.h"
#include "cli/session/session.h"
#include "hub/pull.h"

#include <strings.h>

static moraine_status add_catalog(mr_models *models, const char *path, moraine_error *error) {
    mr_json_file file = {0};
    moraine_status status = mr_json_file_read(path, &file, error);
    if (status == MORAINE_OK)
        status = mr_catalog_extend(file.root, file.name, &models->catalog, error);
    mr_json_file_free(&file);
    return status;
}

static mr_path own_catalog(const mr_models *models, const char *name) {
    return mr_path_of("%s/%s/" MR_OWN_CATALOG, models->dir.folder.text, name);
}

/* A damaged one must not stand in the way of the other releases. */
static moraine_status add_repository(void *user, const char *name, moraine_error *error) {
    (void)error;
    const mr_path path = own_catalog(user, name);
    moraine_error cause;
    if (strstr(name, "--") && mr_path_exists(path.text) && add_catalog(user, path.text, &cause) != MORAINE_OK)
        mr_console_note("moraine: leaving out %s: %s", name, cause.message);
    return MORAINE_OK;
}

moraine_status mr_models_open(mr_models *models, const mr_settings *settings, moraine_error *error) {
    *models = (mr_models){.catalog = mr_catalog_builtin()};
    const char *folder =
        settings->models_directory ? settings->models_directory : mr_user_path(MR_USER_MODELS);
    models->dir = mr_models_dir_at(folder ? folder : "", &models->catalog);
    if (!models->dir.folder.text[0])
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "there is no folder for downloaded models: set HOME, MORAINE_HOME or --models-dir");
    mr_folder_list(models->dir.folder.text, add_repository, models, NULL); /* it may not exist yet */
    return settings->catalog ? add_catalog(models, settings->catalog, error) : MORAINE_OK;
}

void mr_models_close(mr_models *models) {
    mr_catalog_free(&models->catalog);
}

moraine_status mr_models_with(mr_models_action *action, const mr_settings *settings, moraine_error *error) {
    mr_models models;
    moraine_status status = mr_models_open(&models, settings, error);
    if (status == MORAINE_OK)
        status = action(&models, settings, error);
    mr_models_close(&models);
    return status;
}

static moraine_status refuse_name(const mr_models *models, const char *name, const char *what,
                                  moraine_error *error) {
    mr_suggestion suggestion = {.typed = mr_text_of(name)};
    for (size_t i = 0; i < models->catalog.count; i++)
        mr_suggestion_consider(&suggestion, models->catalog.releases[i].name);
    return mr_fail(error, MORAINE_ERROR_ARGUMENT, "'%s' is %s that `moraine list` shows%s", name, what,
                   mr_suggestion_text(&suggestion));
}

moraine_status mr_models_find(const mr_models *models, const mr_settings *settings,
                              const mr_release **release, moraine_error *error) {
    mr_repository_choice choice;
    if (settings->hf_repo)
        MR_TRY(mr_repository_parse(settings->hf_repo, settings->hf_file, &choice, error));
    const char *name = settings->hf_repo ? choice.name : settings->model;
    *release = mr_catalog_find(&models->catalog, name);
    return *release ? MORAINE_OK : refuse_name(models, name, "not a name", error);
}

static moraine_status check_fit(const mr_preview *preview, const mr_settings *settings, mr_command_id command,
                                moraine_error *error) {
    moraine_model *model;
    MR_TRY(mr_preview_open_model(preview, settings, command, &model, error));
    moraine_options options = mr_session_options(settings);
    options.notice = NULL;
    moraine_plan *plan;
    moraine_error cause;
    const moraine_status status = moraine_plan_make(model, &options, &plan, &cause);
    moraine_plan_free(plan);
    moraine_model_close(model);
    if (status == MORAINE_OK)
        return MORAINE_OK;
    return mr_fail(error, status, "%s. Nothing was downloaded%s", cause.message,
                   command == MR_COMMAND_PULL ? ": --yes does so all the same" : "");
}

moraine_status mr_models_find_or_add(mr_models *models, const mr_settings *settings, mr_command_id command,
                                     const mr_release **release, moraine_error *error) {
    const moraine_status found = mr_models_find(models, settings, release, error);
    if (found == MORAINE_OK || !settings->hf_repo)
        return found;
    mr_preview preview = {0};
    moraine_status status = mr_preview_repository(&preview, settings, error);
    if (status == MORAINE_OK && !(command == MR_COMMAND_PULL && settings->yes))
        status = check_fit(&preview, settings, command, error);
    if (status == MORAINE_OK)
        status = mr_models_dir_describe(&models->dir, &preview.release, error);
    if (status == MORAINE_OK)
        status = add_catalog(models, own_catalog(models, preview.release.name).text, error);
    mr_preview_close(&preview);
    MR_TRY(status);
    return mr_models_find(models, settings, release, error);
}

moraine_status mr_models_source(const mr_settings *settings, mr_hub_source *source, moraine_error *error) {
    if (settings->offline)
        return mr_fail(error, MORAINE_ERROR_IO,
                       "files are missing, and --offline forbids asking the hub: leave it out");
    MR_TRY(mr_hub_source_from_environment(source, settings->hf_token, error));
    if (settings->connections.given)
        source->connections = (uint32_t)settings->connections.value;
    if (settings->retries.given)
        source->retries = (uint32_t)settings->retries.value;
    return MORAINE_OK;
}

static void announce(const mr_models *models, const mr_release *release) {
    mr_console_note("%s: %s, of which %s to download into %s\nFrom %s, under the licence: %s", release->name,
                    mr_format_size(mr_release_bytes(release)).text,
                    mr_format_size(mr_models_dir_missing_bytes(&models->dir, release)).text,
                    models->dir.folder.text, release->files[0].repository, release->licence);
}

static bool on_progress(void *user, const char *stage, uint64_t done, uint64_t total) {
    if (total)
        mr_transfer_progress_show(user, stage, done, total);
    return !mr_interrupted();
}

static void on_notice(void *user, const char *message) {
    (void)user;
    mr_console_note("moraine: %s", message);
}

static moraine_status fetch(const mr_models *models, const mr_release *release, const mr_settings *settings,
                            moraine_error *error) {
    mr_hub_source source;
    if (!settings->verify && mr_models_dir_has(&models->dir, release))
        return MORAINE_OK;
    MR_TRY(mr_models_source(settings, &source, error));
    mr_transfer_progress progress = {0};
    const moraine_options callbacks = {.user = &progress, .progress = on_progress, .notice = on_notice};
    mr_signals_catch();
    moraine_status status = mr_pull(&models->dir, release, &source, settings->verify, &callbacks, error);
    mr_progress_end();
    if (status == MORAINE_CANCELLED)
        mr_console_note("The partial download is kept: the same command continues from there.");
    return status;
}

moraine_status mr_models_pull(const mr_models *models, const mr_release *release, const mr_settings *settings,
                              moraine_error *error) {
    announce(models, release);
    return fetch(models, release, settings, error);
}

/* Only a person at a terminal is asked: a pipe's next line is a prompt, not an answer. */
static bool user_agrees(const mr_models *models, const mr_release *release) {
    if (!mr_stream_is_terminal(stdin) || !mr_stream_is_terminal(stderr))
        return false;
    announce(models, release);
    fputs("Download it now? [y/N] ", stderr);
    char answer[8] = "";
    int byte;
    for (size_t length = 0; (byte = mr_stdin_byte()) != EOF && byte != '\n';)
        if (length + 1 < sizeof answer)
            answer[length++] = (char)byte;
    return byte == '\n' && (!strcasecmp(answer, "y") || !strcasecmp(answer, "yes"));
}

static moraine_status resolve(mr_models *models, const mr_settings *settings, mr_command_id command,
                              mr_path *path, moraine_error *error) {
    const bool offer = command & (MR_COMMAND_RUN | MR_COMMAND_SERVE);
    const mr_release *release = NULL;
    if (settings->hf_repo && offer)
        MR_TRY(mr_models_find_or_add(models, settings, command, &release, error));
    else if (mr_models_find(models, settings, &release, NULL) != MORAINE_OK && settings->hf_repo)
        return mr_fail(error, MORAINE_ERROR_IO, "%s is not downloaded: give the same -hf to `moraine pull`",
                       settings->hf_repo);
    if (!release && strchr(settings->model, ' ') && !(command & (MR_COMMAND_SERVE | MR_COMMAND_LAUNCH)))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "'%s' is neither a file nor a folder; if it is a prompt, put -p before it",
                       settings->model);
    if (!release)
        return refuse_name(models, settings->model, "neither a file, nor a folder, nor a name", error);
    *path = mr_models_dir_path(&models->dir, release, release->files[0].path);
    if (mr_models_dir_has(&models->dir, release))
        return MORAINE_OK;
    if (offer && (settings->yes || settings->hf_repo))
        return mr_models_pull(models, release, settings, error);
    if (offer && user_agrees(models, release))
        return fetch(models, release, settings, error);
    return mr_fail(error, MORAINE_ERROR_IO, "%s is not downloaded (%s are missing): run `moraine pull %s`%s",
                   release->name, mr_format_size(mr_models_dir_missing_bytes(&models->dir, release)).text,
                   release->name, offer ? ", or add --yes" : "");
}

static bool may_be_name(const mr_settings *settings) {
    const char *model = settings->model;
    return settings->hf_repo ||
           (model && mr_path_name(model) == model && !strstr(model, ".gguf") && !mr_path_exists(model));
}

/* Whether it names a release or a repository; with `absent`, one that is not wholly downloaded. */
static bool names(const mr_settings *settings, bool absent) {
    if (!may_be_name(settings))
        return false;
    mr_models models;
    const mr_release *release = NULL;
    if (mr_models_open(&models, settings, &(moraine_error){0}) == MORAINE_OK)
        mr_models_find(&models, settings, &release, NULL);
    const bool found =
        release ? !absent || !mr_models_dir_has(&models.dir, release) : settings->hf_repo != NULL;
    mr_models_close(&models);
    return found;
}

bool mr_models_names_release(const mr_settings *settings) {
    return names(settings, false);
}

bool mr_models_names_absent(const mr_settings *settings) {
    return names(settings, true);
}

moraine_status mr_models_resolve(mr_settings *settings, mr_command_id command, mr_path *path,
                                 moraine_error *error) {
    if (!may_be_name(settings))
        return MORAINE_OK;
    mr_models models;
    moraine_status status = mr_models_open(&models, settings, error);
    if (status == MORAINE_OK)
        status = resolve(&models, settings, command, path, error);
    mr_models_close(&models);
    if (status == MORAINE_OK) {
        settings->model = path->text;
        settings->hf_repo = NULL;
    }
    return status;
}
