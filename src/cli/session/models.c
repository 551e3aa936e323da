/* Resolves a release's name to its files, and downloads it on request. */
#include "cli/session/models.h"

#include "base/os_console.h"
#include "base/os_write.h"
#include "cli/io/console.h"
#include "cli/io/progress.h"
#include "cli/io/signals.h"
#include "cli/options/paths.h"
#include "cli/options/suggest.h"
#include "hub/pull.h"

#include <strings.h>

moraine_status mr_models_open(mr_models *models, const mr_settings *settings, moraine_error *error) {
    *models = (mr_models){.catalog = mr_catalog_builtin()};
    const char *folder =
        settings->models_directory ? settings->models_directory : mr_user_path(MR_USER_MODELS);
    models->dir = mr_models_dir_at(folder ? folder : "", &models->catalog);
    if (!models->dir.folder.text[0])
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "there is no folder for downloaded models: set HOME, MORAINE_HOME or --models-dir");
    if (!settings->catalog)
        return MORAINE_OK;
    MR_TRY(mr_json_file_read(settings->catalog, &models->file, error));
    return mr_catalog_read(models->file.root, models->file.name, &models->catalog, error);
}

void mr_models_close(mr_models *models) {
    mr_catalog_free(&models->catalog);
    mr_json_file_free(&models->file);
}

static moraine_status refuse_name(const mr_models *models, const char *name, const char *what,
                                  moraine_error *error) {
    mr_suggestion suggestion = {.typed = mr_text_of(name)};
    for (size_t i = 0; i < models->catalog.count; i++)
        mr_suggestion_consider(&suggestion, models->catalog.releases[i].name);
    return mr_fail(error, MORAINE_ERROR_ARGUMENT, "'%s' is %s that `moraine list` shows%s", name, what,
                   mr_suggestion_text(&suggestion));
}

moraine_status mr_models_find(const mr_models *models, const char *name, const mr_release **release,
                              moraine_error *error) {
    *release = mr_catalog_find(&models->catalog, name);
    return *release ? MORAINE_OK : refuse_name(models, name, "not a name", error);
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
    MR_TRY(mr_hub_source_from_environment(&source, error));
    if (settings->connections.given)
        source.connections = (uint32_t)settings->connections.value;
    if (settings->retries.given)
        source.retries = (uint32_t)settings->retries.value;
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

static moraine_status resolve(const mr_models *models, const mr_settings *settings, bool offer, mr_path *path,
                              moraine_error *error) {
    const mr_release *release = mr_catalog_find(&models->catalog, settings->model);
    if (!release && strchr(settings->model, ' '))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "'%s' is neither a file nor a folder; if it is a prompt, put -p before it",
                       settings->model);
    if (!release)
        return refuse_name(models, settings->model, "neither a file, nor a folder, nor a name", error);
    *path = mr_models_dir_path(&models->dir, release, release->files[0].path);
    if (mr_models_dir_has(&models->dir, release))
        return MORAINE_OK;
    if (offer && settings->yes)
        return mr_models_pull(models, release, settings, error);
    if (offer && user_agrees(models, release))
        return fetch(models, release, settings, error);
    return mr_fail(error, MORAINE_ERROR_IO, "%s is not downloaded (%s are missing): run `moraine pull %s`%s",
                   release->name, mr_format_size(mr_models_dir_missing_bytes(&models->dir, release)).text,
                   release->name, offer ? ", or add --yes" : "");
}

static bool may_be_name(const char *model) {
    return model && mr_path_name(model) == model && !strstr(model, ".gguf") && !mr_path_exists(model);
}

bool mr_models_names_release(const mr_settings *settings) {
    if (!may_be_name(settings->model))
        return false;
    mr_models models;
    const bool found = mr_models_open(&models, settings, &(moraine_error){0}) == MORAINE_OK &&
                       mr_catalog_find(&models.catalog, settings->model);
    mr_models_close(&models);
    return found;
}

moraine_status mr_models_resolve(mr_settings *settings, bool offer, mr_path *path, moraine_error *error) {
    if (!may_be_name(settings->model))
        return MORAINE_OK;
    mr_models models;
    moraine_status status = mr_models_open(&models, settings, error);
    if (status == MORAINE_OK)
        status = resolve(&models, settings, offer, path, error);
    mr_models_close(&models);
    if (status == MORAINE_OK)
        settings->model = path->text;
    return status;
}
