/* moraine doctor: examines the machine, optionally calibrates, and prints a report. */
#include "cli/commands/doctor.h"

#include "base/os_disk.h"
#include "cli/commands/handler.h"
#include "cli/io/console.h"
#include "cli/io/signals.h"
#include "cli/options/paths.h"
#include "cli/session/models.h"
#include "cli/session/session.h"

enum { MIN_SAMPLE_BYTES = 64 << 20 }; /* the smallest file worth timing */

/* A model's first shard may be only a header, too small to time. Its folder is measured instead. */
static mr_path disk_to_measure(const moraine_model *model, const mr_settings *settings) {
    const char *file = model ? moraine_model_describe(model)->path : NULL;
    const char *folder =
        settings->models_directory ? settings->models_directory : mr_user_path(MR_USER_MODELS);
    mr_path_facts facts;
    if (!file)
        return mr_path_of("%s", folder ? folder : "");
    if (mr_path_examine(file, &facts) && facts.size >= MIN_SAMPLE_BYTES)
        return mr_path_of("%s", file);
    return mr_path_of("%.*s.", (int)(mr_path_name(file) - file), file);
}

static moraine_status check_problems(const moraine_machine *machine, moraine_error *error) {
    for (uint32_t i = 0; i < machine->problem_count; i++)
        if (machine->problems[i]->serious)
            return mr_fail(error, MORAINE_ERROR_DEVICE, "a GPU cannot be used: the report says what to do");
    return MORAINE_OK;
}

static moraine_status run(const moraine_model *model, const mr_settings *settings, moraine_error *error) {
    const moraine_options options = mr_session_options(settings);
    const mr_path disk = disk_to_measure(model, settings);
    moraine_machine *machine = NULL;
    mr_signals_catch();
    moraine_status status =
        moraine_machine_examine(&options, disk.text[0] ? disk.text : NULL, &machine, error);
    mr_progress_end();
    MR_TRY(status);

    /* The report is printed even if the calibration fails, since it may say why. */
    mr_calibration calibration;
    if (settings->calibrate)
        status = mr_calibrate(model, settings, &calibration, error);
    const mr_calibration *done = settings->calibrate && status == MORAINE_OK ? &calibration : NULL;
    if (!settings->json)
        mr_doctor_report_print(machine, done);
    else if (mr_doctor_report_print_json(machine, done, error) != MORAINE_OK)
        status = error->status;
    if (status == MORAINE_OK)
        status = check_problems(machine, error);
    moraine_machine_free(machine);
    return status;
}

static moraine_status check(const mr_settings *settings, moraine_error *error) {
    if (settings->calibrate && !settings->model && !settings->hf_repo)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "--calibrate needs a MODEL, since what it learns holds for one model only");
    return MORAINE_OK;
}

/* A catalog name needs no open model: the disk of the models folder can be measured before the download. */
static bool needs_model(const mr_settings *settings) {
    return (settings->model || settings->hf_repo) &&
           (settings->calibrate || !mr_models_names_release(settings));
}

const mr_handler mr_doctor_handler = {.check = check, .needs_model = needs_model, .run = run};
