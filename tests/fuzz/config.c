/* What users type and edit: arguments, the config file, catalogs and lists of tokens; and the replies of
 * another server that `bench --url` reads. No command is run. */
#include "cli/options/config.h"

#include "cli/bench/remote/stream.h"
#include "cli/commands.h"
#include "cli/commands/logits.h"
#include "cli/options/arguments.h"
#include "fuzz.h"
#include "hub/catalog.h"

/* The linker puts this in the place of mr_console_note. */
void keep_quiet(const char *format, ...) __asm__("__wrap_mr_console_note");

void keep_quiet(const char *format, ...) {
    (void)format;
}

static const mr_command *take_command(mr_text *input) {
    size_t count = 1;
    while (mr_commands[count].name)
        count++;
    return &mr_commands[(uint8_t)(take_byte(input) - '0') % count];
}

static void check_option(const mr_option *o, const void *field) {
    const mr_optional_int *whole = field;
    const mr_optional_float *real = field;
    const mr_repeated *repeated = field;
    if (o->kind == MR_VALUE_INTEGER && whole->given)
        require((double)whole->value >= o->low && (double)whole->value <= o->high);
    if (o->kind == MR_VALUE_SIZE && whole->given)
        require(whole->value && whole->value <= (uint64_t)1 << 60);
    if (o->kind == MR_VALUE_FLOAT && real->given)
        require(real->value >= (float)o->low && real->value <= (float)o->high);
    if (o->kind >= MR_VALUE_TEXT && o->kind <= MR_VALUE_DEVICES && *(const char *const *)field)
        require(strlen(*(const char *const *)field) || o->kind < MR_VALUE_MODEL);
    for (size_t i = 0; mr_option_repeats(o) && i < repeated->count; i++)
        require(i < MR_MAX_REPEATS && strlen(repeated->values[i]));
}

/* Every value is within its option's range, and every string is still there. */
static void check_settings(const mr_command *command, const mr_settings *settings) {
    for (const mr_option *o = mr_options; o < mr_options_end; o++)
        check_option(o, (const char *)settings + o->offset);
    moraine_error error = {0};
    const mr_handler *handler = mr_command_handler(command);
    if (handler->check)
        accepted(handler->check(settings, &error), &error);
}

/* A digit for the command, and then the arguments. */
static void arguments(mr_text input) {
    const mr_command *command = take_command(&input);
    char *words[80];
    int count = 0;
    while (input.length && count < (int)MR_COUNT(words))
        words[count++] = string_of(take_until(&input, 0));
    char **list = exact_copy((mr_text){(const char *)words, (size_t)count * sizeof *words});
    mr_settings settings;
    moraine_error error = {0};
    if (accepted(mr_arguments_parse(command->id, count, list, &settings, &(mr_given){0}, &error), &error))
        check_settings(command, &settings);
    while (count--)
        free(words[count]);
    free(list);
}

/* A digit for the command, and then the file. A flag always wins. */
static void config_file(mr_text input) {
    const mr_command *command = take_command(&input);
    mr_settings settings = {.config = write_file("config.json", input), .threads = {true, 3}};
    mr_given given = {0};
    given.options[mr_option_find(mr_text_of("--threads")) - mr_options] = true;
    mr_config config = {0};
    moraine_error error = {0};
    if (accepted(mr_config_apply(&config, command->id, &given, &settings, &error), &error)) {
        require(settings.threads.value == 3 && !settings.help);
        check_settings(command, &settings);
    }
    mr_config_free(&config);
}

static void check_place(const char *text) {
    require(text[0] && !strchr("./-", text[0]) && !strstr(text, "/.") && !strpbrk(text, "\\:?#%@ \r\n"));
}

/* No name leads out of the folder of models, or to another address. */
static void catalog(mr_text input) {
    mr_json_file file;
    mr_catalog read = {0};
    moraine_error error = {0};
    if (accepted(mr_json_file_read(write_file("catalog.json", input), &file, &error), &error))
        accepted(mr_catalog_read(file.root, file.name, &read, &error), &error);
    for (size_t i = 0; i < read.count; i++) {
        const mr_release *release = &read.releases[i];
        check_place(release->name);
        require(mr_catalog_find(&read, release->name) == release &&
                mr_release_bytes(release) >= release->file_count);
        for (size_t f = 0; f < release->file_count; f++) {
            check_place(release->files[f].repository);
            check_place(release->files[f].revision);
            check_place(release->files[f].path);
        }
    }
    mr_catalog_free(&read);
    mr_json_file_free(&file);
}

static void token_ids(mr_text input) {
    moraine_tokens tokens = {0};
    moraine_error error = {0};
    if (accepted(mr_logits_read_ids(write_file("ids.txt", input), 1000, &tokens, &error), &error))
        require(tokens.count);
    for (size_t i = 0; i < tokens.count; i++)
        require((uint32_t)tokens.ids[i] < 1000);
    moraine_tokens_free(&tokens);
}

/* It does not matter where the bytes are cut. */
static void remote_stream(mr_text input) {
    mr_remote_stream whole, cut;
    mr_remote_stream_init(&whole);
    mr_remote_stream_init(&cut);
    mr_remote_stream_feed(&whole, input, 1);
    for (size_t i = 0; i < input.length; i++)
        mr_remote_stream_feed(&cut, (mr_text){input.data + i, 1}, 1);
    mr_remote_stream_end(&whole, 2);
    mr_remote_stream_end(&cut, 2);
    require(mr_text_equal(mr_buffer_text(&whole.content), mr_buffer_text(&cut.content)));
    require(whole.deltas == cut.deltas && !strcmp(whole.problem, cut.problem));
    mr_remote_stream_free(&whole);
    mr_remote_stream_free(&cut);
}

/* Each option, as a flag and as a key, for a command that takes it. */
static void generate(fuzz_seeds *seeds) {
    static const char *const values[] = {[MR_VALUE_SIZE] = "1.5G",
                                         [MR_VALUE_SCALED_FILES] = "a:0.5,b:-1",
                                         [MR_VALUE_RANGE] = "1 2",
                                         [MR_VALUE_CVEC_DIR] = "single:2"};
    for (const mr_option *o = mr_options; o < mr_options_end; o++) {
        int command = 0;
        while (!(mr_commands[command].id & o->commands))
            command++;
        const char *value = mr_option_words(o)                              ? mr_option_words(o)
                            : o->kind < MR_COUNT(values) && values[o->kind] ? values[o->kind]
                                                                            : "1";
        const int length = (int)(mr_option_words(o) ? strcspn(value, " ") : strlen(value));
        char seed[160];
        if (o->kind == MR_VALUE_FLAG)
            snprintf(seed, sizeof seed, "%d%s", command, o->name);
        else
            snprintf(seed, sizeof seed, "%d%s=%.*s", command, o->name, length, value);
        seeds_add(seeds, '0', mr_text_of(seed));
        snprintf(seed, sizeof seed, o->kind == MR_VALUE_FLAG ? "%d{\"%s\":true}" : "%d{\"%s\":\"%.*s\"}",
                 command, o->name + 2, length, value);
        seeds_add(seeds, '1', mr_text_of(seed));
    }
}

const fuzz_target config_target = {
    "config", {arguments, config_file, catalog, token_ids, remote_stream}, generate, 3000};
