/* The command-line parser: Moraine's own flags (option_table.c), and those of other engines
 * (compat_flags.c). */
#include "cli/options/arguments.h"

#include "cli/io/console.h"
#include "cli/io/files.h"
#include "cli/options/command.h"
#include "cli/options/compat_flags.h"
#include "cli/options/paths.h"
#include "cli/options/suggest.h"
#include "json/json.h"

#include <inttypes.h>
#include <json-c/linkhash.h>

typedef struct parser {
    mr_command_id command;
    char **next, **end;
    mr_settings *settings;
    mr_given *given;
    const char *shard, *pack;   /* from Strata's flags */
    const mr_given *overriding; /* for a variable: the options that take precedence */
    moraine_error *error;
} parser;

static moraine_status check_command(const parser *p, const mr_option *o, const char *name) {
    if (o->commands & p->command)
        return MORAINE_OK;
    char names[128] = "";
    for (const mr_command *command = mr_commands; command->name; command++)
        if (o->commands & command->id)
            snprintf(strchr(names, 0), sizeof names - strlen(names), "%s%s", *names ? ", " : "",
                     command->name);
    return mr_fail(p->error, MORAINE_ERROR_ARGUMENT, "%s belongs to another command: %s", name, names);
}

/* Shells do not expand the ~ in --models-dir=~/ssd, and a folder named ~ would be dangerous to remove. */
static const char *expand(const mr_option *o, const char *value) {
    static mr_path paths[MR_MAX_OPTIONS];
    const bool is_path = o->kind == MR_VALUE_MODEL || o->kind == MR_VALUE_FILE || o->kind == MR_VALUE_FOLDER;
    if (!is_path || *value != '~')
        return value;
    paths[o - mr_options] = mr_expand_home(value);
    return paths[o - mr_options].text;
}

static moraine_status set(const parser *p, const mr_option *o, const char *name, const char *value) {
    MR_TRY(check_command(p, o, name));
    if (o->kind == MR_VALUE_MODEL && p->settings->model)
        return mr_fail(p->error, MORAINE_ERROR_ARGUMENT,
                       "'%s' is the model, so '%s' is one argument too many", p->settings->model, value);
    const bool is_input =
        (o->choice && o->kind != MR_VALUE_MODEL) || o->offset == offsetof(mr_settings, system);
    if (is_input && o->kind != MR_VALUE_FLAG && p->given->options[o - mr_options])
        mr_console_note("moraine: %s is given again, and only the last one counts", o->name);
    p->given->options[o - mr_options] = true;
    return mr_option_set(o, name, expand(o, value), p->settings, p->error);
}

static moraine_status set_model(const parser *p, const char *value) {
    const mr_option *o = mr_option_find(mr_text_of("--model"));
    if (!(o->commands & p->command))
        return mr_fail(p->error, MORAINE_ERROR_ARGUMENT, "'%s' is one argument too many", value);
    return set(p, o, "MODEL", value);
}

/* Resets a file, effort or integer option to its default, which then also overrides the config file. */
static moraine_status reset(const parser *p, const mr_option *o, const char *name) {
    MR_TRY(check_command(p, o, name));
    p->given->options[o - mr_options] = true;
    memset((char *)p->settings + o->offset, 0,
           o->kind == MR_VALUE_FILE     ? sizeof(char *)
           : o->kind == MR_VALUE_EFFORT ? sizeof(mr_effort)
                                        : sizeof(mr_optional_int));
    return MORAINE_OK;
}

static moraine_status set_plus_one(const parser *p, const mr_option *o, const char *name, const char *value) {
    const char *end = value;
    uint64_t number;
    if (!mr_parse_digits(&end, (uint64_t)o->high - 1, &number) || *end)
        return mr_fail(p->error, MORAINE_ERROR_ARGUMENT, "%s takes a whole number below %.0f, not '%s'", name,
                       o->high, value);
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRIu64, number + 1);
    return set(p, o, name, digits);
}

/* A file of keys has one in each line, between comments. They become a list with commas. */
static moraine_status join_keys(char *text, const char *name, moraine_error *error) {
    char *out = text;
    for (char *line = text, *next; *line; line = next) {
        const size_t length = strcspn(line, "\r\n");
        next = line + length + (line[length] != 0);
        if (!length || *line == '#')
            continue;
        if (memchr(line, ',', length))
            return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s: a key has a comma: use $MORAINE_API_KEY",
                           name);
        if (out > text)
            *out++ = ',';
        out = (char *)memmove(out, line, length) + length;
    }
    *out = 0;
    return *text ? MORAINE_OK : mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s: the file has no key", name);
}

static moraine_status set_from_file(const parser *p, const mr_option *o, const char *name, const char *path) {
    static mr_buffer texts[MR_MAX_OPTIONS]; /* the settings point into them */
    MR_TRY(check_command(p, o, name));
    mr_buffer *text = &texts[o - mr_options];
    mr_buffer_free(text);
    *text = (mr_buffer){0};
    moraine_error cause;
    if (mr_input_read(path, text, &cause) != MORAINE_OK)
        return mr_fail(p->error, MORAINE_ERROR_ARGUMENT, "%s: %s", name, cause.message);
    if (text->length && text->data[text->length - 1] == '\n')
        text->data[--text->length] = 0;
    if (o->offset == offsetof(mr_settings, api_key)) {
        MR_TRY(join_keys(text->data, name, p->error));
        p->settings->api_key_is_list = true;
        p->given->options[o - mr_options] = true;
        return mr_option_set(o, "the key file", text->data, p->settings, p->error);
    }
    return set(p, o, name, text->data);
}

static moraine_status apply(parser *p, const char *flag, const char *name, const char *value);

static moraine_status take_template_argument(parser *p, const char *name, const char *key,
                                             json_object *value) {
    const char *text = json_object_get_string(value);
    char label[160];
    snprintf(label, sizeof label, "%.80s %.60s", name, key);
    if (!text)
        return MORAINE_OK;
    if (!strcmp(key, "enable_thinking"))
        return apply(p, "--reasoning", label, text);
    if (!strcmp(key, "reasoning_effort"))
        return apply(p, "--reasoning-effort", label, text);
    if (!strcmp(key, "preserve_thinking") && json_object_is_type(value, json_type_boolean))
        return apply(p, json_object_get_boolean(value) ? "--reasoning-preserve" : "--no-reasoning-preserve",
                     label, "");
    return mr_fail(
        p->error, MORAINE_ERROR_ARGUMENT,
        "%s: the template takes only enable_thinking, reasoning_effort and a boolean preserve_thinking",
        label);
}

static moraine_status take_template_arguments(parser *p, const char *name, const char *text) {
    json_object *root = NULL;
    MR_TRY(mr_json_parse(mr_text_of(text), name, &root, p->error));
    moraine_status status = MORAINE_OK;
    if (json_object_is_type(root, json_type_object)) {
        json_object_object_foreach(root, key, value) {
            if (status == MORAINE_OK)
                status = take_template_argument(p, name, key, value);
        }
    } else {
        status = mr_fail(p->error, MORAINE_ERROR_ARGUMENT, "%s takes a JSON object", name);
    }
    json_object_put(root);
    return status;
}

static moraine_status translate(parser *p, const mr_compat_flag *row, const char *name, const char *value) {
    const mr_option *o = mr_option_find(mr_text_of(row->option));
    switch (row->action) {
    case MR_COMPAT_SETS:
        MR_TRY(set(p, o, name, row->value ? row->value : value));
        break;
    case MR_COMPAT_SETS_PLUS_ONE:
        MR_TRY(set_plus_one(p, o, name, value));
        break;
    case MR_COMPAT_SETS_LIMIT:
        MR_TRY(reset(p, mr_option_find(mr_text_of(name)), name));
        MR_TRY(set(p, o, name, value + strcspn(value, ":") + 1));
        break;
    case MR_COMPAT_SETS_FROM_FILE:
        return set_from_file(p, o, name, value);
    case MR_COMPAT_TEMPLATE_ARGUMENTS:
        return take_template_arguments(p, name, value);
    case MR_COMPAT_RESETS:
        MR_TRY(reset(p, o, name));
        break;
    case MR_COMPAT_NAMES_SHARD:
        p->shard = value;
        break;
    case MR_COMPAT_NEEDS_MODEL:
        p->pack = value;
        break;
    case MR_COMPAT_IGNORED:
        if (p->command & MR_COMMAND_LAUNCH) /* it was meant for the agent, as -p is */
            return mr_fail(p->error, MORAINE_ERROR_ARGUMENT, "%s means nothing to the server", name);
        break;
    case MR_COMPAT_REFUSED:
        return mr_fail(p->error, MORAINE_ERROR_ARGUMENT, "%s: %s", name, row->note);
    }
    if (row->is_servers) /* such a value may be a secret */
        value = "";
    if (row->note)
        mr_console_note("moraine: %s%s%s: %s", name, *value ? " " : "", value, row->note);
    return MORAINE_OK;
}

static moraine_status refuse_unknown(const parser *p, mr_text name) {
    mr_suggestion suggestion = {.typed = name};
    for (const mr_option *o = mr_options; o < mr_options_end; o++)
        if (o->commands & p->command)
            mr_suggestion_consider(&suggestion, o->name);
    return mr_fail(p->error, MORAINE_ERROR_ARGUMENT, "unknown option '%.*s'%s", (int)name.length, name.data,
                   mr_suggestion_text(&suggestion));
}

/* `name` is how the user wrote `flag`. */
static moraine_status apply(parser *p, const char *flag, const char *name, const char *value) {
    const mr_compat_flag *row = mr_compat_match(flag, value, p->command);
    const mr_option *o = mr_option_find(mr_text_of(flag));
    if (p->overriding && row)
        o = mr_option_find(mr_text_of(row->option));
    if (p->overriding && o && !(o->commands & p->command))
        return MORAINE_OK;
    if (p->overriding && o && mr_option_is_given(o, p->overriding)) {
        mr_console_note("moraine: %s: ignored; %s is given", name, o->name);
        return MORAINE_OK;
    }
    MR_TRY(row ? translate(p, row, name, value)
           : o ? set(p, o, name, value)
               : refuse_unknown(p, mr_text_of(flag)));
    if (p->overriding && o && !(row && row->note))
        mr_console_note("moraine: %s sets %s", name, o->name);
    return MORAINE_OK;
}

static moraine_status parse_flag(parser *p, const char *argument) {
    const mr_text typed = {argument, strcspn(argument, "=")};
    char name[64];
    snprintf(name, sizeof name, "%.*s", (int)typed.length, typed.data);
    for (char *underscore; name[1] == '-' && (underscore = strchr(name, '_'));) /* as llama.cpp allows */
        *underscore = '-';
    const mr_option *o = mr_option_find(mr_text_of(name));
    const mr_compat_flag *compat = mr_compat_find(name, p->command);
    if (!o && !compat)
        return refuse_unknown(p, typed);
    if (!compat)
        MR_TRY(check_command(p, o, name));

    bool attached = argument[typed.length] == '=', follows = p->next < p->end;
    bool takes_value = o ? o->kind != MR_VALUE_FLAG : compat->pattern != NULL;
    if (compat && compat->value_is_optional && !attached)
        takes_value = follows && mr_compat_is_switch(*p->next);
    if (!takes_value && attached)
        return mr_fail(p->error, MORAINE_ERROR_ARGUMENT, "%s takes no value", name);
    const bool empty = attached && !argument[typed.length + 1] && compat && compat->value_is_optional;
    if (empty || (takes_value && !attached && !follows))
        return mr_fail(p->error, MORAINE_ERROR_ARGUMENT, "%s needs a value%s%s", o ? o->name : name,
                       o ? ": " : "", o ? o->value_name : "");
    const char *value = !takes_value ? "" : attached ? argument + typed.length + 1 : *p->next++;
    char pair[64];
    if (o && o->kind == MR_VALUE_RANGE && !strchr(value, ' ') && p->next < p->end) {
        snprintf(pair, sizeof pair, "%.30s %.30s", value, *p->next++);
        value = pair;
    }

    return apply(p, name, name, value);
}

moraine_status mr_arguments_parse(mr_command_id command, int count, char **arguments, mr_settings *settings,
                                  mr_given *given, moraine_error *error) {
    *settings = (mr_settings){0};
    *given = (mr_given){0};
    parser p = {command, arguments, arguments + count, settings, given, .error = error};
    for (bool options_ended = false; p.next < p.end;) {
        const char *argument = *p.next++;
        if (options_ended || argument[0] != '-')
            MR_TRY(set_model(&p, argument));
        else if (!strcmp(argument, "--"))
            options_ended = true;
        else
            MR_TRY(parse_flag(&p, argument));
    }
    if (command & (MR_COMMAND_PULL | MR_COMMAND_RM) && settings->model && strchr(settings->model, '/'))
        settings->hf_repo = settings->model; /* these take no path */
    if (p.shard && !settings->model && !settings->hf_repo)
        return set_model(&p, p.shard);
    if (p.pack && !settings->model && !settings->hf_repo)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "%s is in Strata's own format: name the GGUF file that it was made from", p.pack);
    return MORAINE_OK;
}

/* ---- Conflicting flags ---- */

static bool has(const mr_given *given, const char *name) {
    return given->options[mr_option_find(mr_text_of(name)) - mr_options];
}

static bool is_for_loading(const mr_option *o) {
    return o->kind == MR_VALUE_MODEL || (o->commands & ~MR_COMMAND_LIST) == MR_LOADING_COMMANDS;
}

moraine_status mr_arguments_check(mr_command_id command, const mr_given *given, const mr_settings *settings,
                                  moraine_error *error) {
    if (command == MR_COMMAND_RM && !has(given, "--model") && !has(given, "--hf-repo")) /* not the config's */
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "rm needs a name: `moraine list` shows them");
    if (has(given, "--hf-file") && !settings->hf_repo)
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "--hf-file needs -hf, to name its repository");
    if (command == MR_COMMAND_RUN && settings->tokens_file &&
        (has(given, "--system") || has(given, "--reasoning-effort")))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "--tokens-file is the whole prompt: leave out --system and --reasoning-effort");
    for (const mr_option *o = mr_options; o < mr_options_end; o++) {
        if (!given->options[o - mr_options])
            continue;
        for (const mr_option *other = o + 1; other < mr_options_end && o->choice; other++)
            if (other->choice == o->choice && given->options[other - mr_options])
                return mr_fail(error, MORAINE_ERROR_ARGUMENT, "give only one of %s and %s", o->name,
                               other->name);
        if (settings->url && is_for_loading(o))
            mr_console_note("moraine: %s: ignored; with --url, the server has its own", o->name);
    }
    return MORAINE_OK;
}

/* ---- Environment variables ---- */

moraine_status mr_arguments_take_variable(mr_command_id command, const mr_env_variable *variable,
                                          const mr_given *given, mr_settings *settings,
                                          moraine_error *error) {
    char name[128];
    snprintf(name, sizeof name, "$%s", variable->name);
    mr_given own = {0};
    parser p = {.command = command, .settings = settings, .given = &own, .overriding = given, .error = error};
    return apply(&p, variable->flag, name, variable->value);
}
