/* The program `moraine`: picks a command, opens the model, and turns the outcome into an exit status. */
#include "base/numbers.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/session.h"
#include "cli/signals.h"

enum { EXIT_DONE, EXIT_FAILED, EXIT_USAGE };

static const mr_command *const commands[] = {&mr_run_command,    &mr_serve_command,    &mr_plan_command,
                                             &mr_logits_command, &mr_tokenize_command, &mr_bench_command};

static const char about_model[] =
    "MODEL is any shard of a GGUF, or its folder. Without it, the built-in test model is used.";

static void print_overview(FILE *stream) {
    fputs("Usage: moraine COMMAND [MODEL] [OPTIONS]\n\n"
          "Runs Qwen3.8-Flash-Next on a GPU and the CPU together.\n\nCommands:\n",
          stream);
    for (size_t i = 0; i < MR_COUNT(commands); i++)
        fprintf(stream, "  %-10s %s\n", commands[i]->name, commands[i]->summary);
    fprintf(stream, "\n%s\n`moraine COMMAND --help` lists the options, `moraine --version` the version.\n",
            about_model);
}

static void print_help(const mr_command *command) {
    printf("Usage: moraine %s [MODEL] %s\n\n%s\n%s\n", command->name, command->synopsis, command->details,
           about_model);
    mr_options_print_help(command->id, stdout);
}

static int conclude(moraine_status status, moraine_error *error) {
    if (status == MORAINE_OK)
        status = mr_console_flush(error);
    if (status == MORAINE_OK)
        return EXIT_DONE;
    mr_console_note("moraine: %s", status == MORAINE_CANCELLED ? "interrupted" : error->message);
    return EXIT_FAILED;
}

static int execute(const mr_command *command, int count, char **arguments, moraine_error *error) {
    mr_settings settings;
    moraine_status status = mr_options_parse(command->id, count, arguments, &settings, error);
    if (status == MORAINE_OK && settings.help) {
        print_help(command);
        return conclude(MORAINE_OK, error);
    }
    if (status == MORAINE_OK && command->check)
        status = command->check(&settings, error);
    if (status != MORAINE_OK) {
        mr_console_note("moraine: %s", error->message);
        mr_console_note("See `moraine %s --help`.", command->name);
        return EXIT_USAGE;
    }
    moraine_model *model = NULL;
    if (!command->needs_model || command->needs_model(&settings))
        status = mr_session_open_model(&settings, &model, error);
    if (status == MORAINE_OK) {
        status = command->run(model, &settings, error);
        moraine_model_close(model);
    }
    return conclude(status, error);
}

int main(int argc, char **argv) {
    moraine_error error = {0};
    mr_signals_init();
    if (mr_console_open(&error) != MORAINE_OK)
        return conclude(error.status, &error);
    if (argc < 2) {
        print_overview(stderr);
        return EXIT_USAGE;
    }
    const char *name = argv[1];
    for (size_t i = 0; i < MR_COUNT(commands); i++)
        if (!strcmp(name, commands[i]->name))
            return execute(commands[i], argc - 2, argv + 2, &error);
    if (!strcmp(name, "--help") || !strcmp(name, "-h") || !strcmp(name, "help")) {
        print_overview(stdout);
    } else if (!strcmp(name, "--version")) {
        puts("moraine " MORAINE_VERSION);
    } else {
        mr_console_note("moraine: unknown command '%s'", name);
        mr_console_note("See `moraine --help`.");
        return EXIT_USAGE;
    }
    return conclude(MORAINE_OK, &error);
}
