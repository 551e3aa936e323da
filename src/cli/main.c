/* The program `moraine`: picks a command, opens the model, and turns the outcome into an exit status. */
#include "base/numbers.h"
#include "cli/commands.h"
#include "cli/io/console.h"
#include "cli/io/signals.h"
#include "cli/options/arguments.h"
#include "cli/options/compat_flags.h"
#include "cli/options/config.h"
#include "cli/options/environment.h"
#include "cli/options/help.h"
#include "cli/options/launch_arguments.h"
#include "cli/options/suggest.h"
#include "cli/session/models.h"
#include "cli/session/session.h"

enum { EXIT_DONE, EXIT_FAILED, EXIT_USAGE };

static int exit_status(moraine_status status, moraine_error *error) {
    if (status == MORAINE_OK)
        status = mr_console_flush(error);
    if (status == MORAINE_OK)
        return EXIT_DONE;
    mr_console_note("moraine: %s", status == MORAINE_CANCELLED ? "interrupted" : error->message);
    return EXIT_FAILED;
}

static moraine_status run_command(const mr_command *command, mr_settings settings, moraine_error *error) {
    const mr_handler *handler = mr_command_handler(command);
    moraine_model *model = NULL;
    mr_path path;
    if (!handler->needs_model || handler->needs_model(&settings)) {
        MR_TRY(mr_models_resolve(&settings, command->id, &path, error));
        MR_TRY(mr_session_open_model(&settings, command->id, &model, error));
    }
    moraine_status status = handler->run(model, &settings, error);
    moraine_model_close(model);
    return status;
}

static int execute(const mr_command *command, int count, char **arguments, mr_config *config,
                   moraine_error *error) {
    const mr_handler *handler = mr_command_handler(command);
    mr_settings settings;
    mr_given given;
    const bool launches = command->id == MR_COMMAND_LAUNCH;
    moraine_status status = launches
                                ? mr_launch_arguments_parse(count, arguments, &settings, &given, error)
                                : mr_arguments_parse(command->id, count, arguments, &settings, &given, error);
    if (status == MORAINE_OK && settings.help) {
        mr_help_command(command);
        return exit_status(MORAINE_OK, error);
    }
    if (status == MORAINE_OK)
        status = mr_config_apply(config, command->id, &given, &settings, error);
    if (status == MORAINE_OK)
        status =
            mr_environment_apply(launches ? MR_COMMAND_SERVE : command->id, &config->given, &settings, error);
    if (status == MORAINE_OK && handler->check)
        status = handler->check(&settings, error);
    if (status == MORAINE_OK)
        status = mr_arguments_check(command->id, &given, &settings, error);
    if (status == MORAINE_OK)
        return exit_status(run_command(command, settings, error), error);
    mr_console_note("moraine: %s", error->message);
    mr_console_note("See `moraine %s --help`.", command->name);
    return EXIT_USAGE;
}

static int generate(const char *what, moraine_error *error) {
    static const struct {
        const char *name;
        void (*print)(void);
    } texts[] = {{"man", mr_help_manual},
                 {"bash", mr_complete_bash},
                 {"zsh", mr_complete_zsh},
                 {"fish", mr_complete_fish},
                 {"flags", mr_compat_print}};
    for (size_t i = 0; what && i < MR_COUNT(texts); i++) {
        if (!strcmp(what, texts[i].name)) {
            texts[i].print();
            return exit_status(MORAINE_OK, error);
        }
    }
    mr_console_note("moraine: --generate takes man, bash, zsh, fish or flags");
    return EXIT_USAGE;
}

static int refuse_command(const char *name) {
    mr_suggestion suggestion = {.typed = mr_text_of(name)};
    for (const mr_command *command = mr_commands; command->name; command++)
        mr_suggestion_consider(&suggestion, command->name);
    mr_suggestion_consider(&suggestion, "--help");
    mr_suggestion_consider(&suggestion, "--version");
    if ((name[0] == '-' || strpbrk(name, "/.")) && !suggestion.best)
        mr_console_note("moraine: a command, such as run or serve, must come before '%s'", name);
    else
        mr_console_note("moraine: unknown command '%s'%s", name, mr_suggestion_text(&suggestion));
    mr_console_note("See `moraine --help`.");
    return EXIT_USAGE;
}

int main(int argc, char **argv) {
    moraine_error error = {0};
    mr_signals_init();
    if (mr_console_open(&error) != MORAINE_OK)
        return exit_status(error.status, &error);
    if (argc < 2) {
        mr_help_overview(stderr);
        return EXIT_USAGE;
    }
    const char *name = argv[1];
    const mr_command *command = mr_command_find(name);
    if (command) {
        mr_config config = {0};
        int status = execute(command, argc - 2, argv + 2, &config, &error);
        mr_config_free(&config);
        return status;
    }
    if (!strcmp(name, "--generate"))
        return generate(argv[2], &error);
    if (!strcmp(name, "--version"))
        printf("moraine " MORAINE_VERSION "\nGPU targets: %s\n",
               *moraine_gpu_targets() ? moraine_gpu_targets() : "none");
    else if (strcmp(name, "--help") != 0 && strcmp(name, "-h") != 0 && strcmp(name, "help") != 0)
        return refuse_command(name);
    else if (argc > 2 && (command = mr_command_find(argv[2])))
        mr_help_command(command);
    else
        mr_help_overview(stdout);
    return exit_status(MORAINE_OK, &error);
}
