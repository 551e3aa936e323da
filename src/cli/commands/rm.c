/* moraine rm: removes a download. */
#include "base/os_write.h"
#include "cli/commands/handler.h"
#include "cli/io/console.h"
#include "cli/session/models.h"
#include "hub/pull.h"

static moraine_status remove_release(mr_models *models, const mr_settings *settings, moraine_error *error) {
    const mr_release *release;
    MR_TRY(mr_models_find(models, settings, &release, error));
    const mr_path folder = mr_path_of("%s/%s", models->dir.folder.text, release->name);
    if (!mr_is_folder(folder.text))
        return mr_fail(error, MORAINE_ERROR_IO, "%s is not in %s", release->name, models->dir.folder.text);
    MR_TRY(mr_pull_remove(&models->dir, release, error));
    mr_console_note("Removed %s.", release->name);
    if (mr_path_exists(folder.text))
        mr_console_note("moraine: %s stays, with whatever else it holds", folder.text);
    return MORAINE_OK;
}

static moraine_status run(const moraine_model *model, const mr_settings *settings, moraine_error *error) {
    (void)model;
    return mr_models_with(remove_release, settings, error);
}

const mr_handler mr_rm_handler = {.needs_model = mr_needs_no_model, .run = run};
