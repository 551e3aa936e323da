/* moraine pull: downloads a release. */
#include "cli/commands/handler.h"
#include "cli/io/console.h"
#include "cli/session/models.h"

static moraine_status pull(mr_models *models, const mr_settings *settings, moraine_error *error) {
    const mr_release *release;
    MR_TRY(mr_models_find_or_add(models, settings, MR_COMMAND_PULL, &release, error));
    MR_TRY(mr_models_pull(models, release, settings, error));
    mr_console_note("Ready: `moraine run %s` chats, and `moraine serve %s` serves.", release->name,
                    release->name);
    mr_path path = mr_models_dir_path(&models->dir, release, release->files[0].path);
    puts(path.text);
    return MORAINE_OK;
}

static moraine_status run(const moraine_model *model, const mr_settings *settings, moraine_error *error) {
    (void)model;
    return mr_models_with(pull, settings, error);
}

static moraine_status check(const mr_settings *settings, moraine_error *error) {
    if (!settings->model && !settings->hf_repo)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "pull needs a name: `moraine list` shows them");
    return MORAINE_OK;
}

const mr_handler mr_pull_handler = {.check = check, .needs_model = mr_needs_no_model, .run = run};
