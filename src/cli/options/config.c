/* Reads the config file, converting each value to the text that its flag would take. */
#include "cli/options/config.h"

#include "base/os_write.h"
#include "base/path.h"
#include "cli/options/command.h"
#include "cli/options/compat_flags.h"
#include "cli/options/paths.h"
#include "cli/options/suggest.h"

#include <json-c/json.h>
#include <stdlib.h>

enum { VERSION = 1 };

typedef struct reader {
    mr_config *config;
    const char *path;
    mr_command_id command;
    const mr_given *given;
    mr_settings *settings;
    const mr_command *section; /* NULL at the top level */
} reader;

static moraine_status own_string(const reader *r, mr_text text, const char **owned, moraine_error *error) {
    json_object *string = json_object_new_string_len(text.data, (int)text.length);
    if (!string || json_object_array_add(r->config->strings, string) != 0) {
        json_object_put(string);
        return mr_fail_memory(error, "the config");
    }
    *owned = json_object_get_string(string);
    return MORAINE_OK;
}

static moraine_status join(const reader *r, const char *key, json_object *list, const char **text,
                           moraine_error *error) {
    mr_buffer items = {0};
    moraine_status status = MORAINE_OK;
    for (size_t i = 0; i < json_object_array_length(list); i++) {
        json_object *item = json_object_array_get_idx(list, i);
        if (!json_object_is_type(item, json_type_string))
            status = mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s takes a list of strings", key);
        mr_buffer_add(&items, i ? "," : "");
        mr_buffer_add(&items, json_object_get_string(item));
    }
    if (status == MORAINE_OK)
        status = items.failed ? mr_fail_memory(error, "the config")
                              : own_string(r, mr_buffer_text(&items), text, error);
    mr_buffer_free(&items);
    return status;
}

/* Resolves a relative path against the config file's folder, so that the working directory does not
 * matter. */
static moraine_status resolve_path(const reader *r, const mr_option *o, const char **text,
                                   moraine_error *error) {
    const char *value = *text;
    if (!*value || mr_path_is_absolute(value) ||
        (o->kind == MR_VALUE_FILE && (!strcmp(value, "-") || !strcmp(value, "off"))))
        return MORAINE_OK;
    mr_path path = !strncmp(value, "~/", 2)
                       ? mr_expand_home(value)
                       : mr_path_of("%.*s%s", (int)(mr_path_name(r->path) - r->path), r->path, value);
    bool is_name = o->kind == MR_VALUE_MODEL && mr_path_name(value) == value && !strstr(value, ".gguf");
    return is_name && !mr_path_exists(path.text) ? MORAINE_OK
                                                 : own_string(r, mr_text_of(path.text), text, error);
}

/* The value as it would be written after the flag. */
static moraine_status value_as_text(const reader *r, const mr_option *o, const char *key, json_object *value,
                                    const char **text, moraine_error *error) {
    json_type type = json_object_get_type(value);
    if (type == json_type_array && o->kind == MR_VALUE_LIST)
        return join(r, key, value, text, error);
    if (type == json_type_boolean && o->kind == MR_VALUE_SWITCH) {
        *text = json_object_get_boolean(value) ? "on" : "off";
        return MORAINE_OK;
    }
    *text = json_object_get_string(value);
    if (type == json_type_double && o->kind == MR_VALUE_INTEGER) { /* programs write 4096.0 */
        char digits[32];
        snprintf(digits, sizeof digits, "%.17g", json_object_get_double(value));
        return own_string(r, mr_text_of(digits), text, error);
    }
    bool is_path = o->kind == MR_VALUE_MODEL || mr_option_names_files(o) || o->kind == MR_VALUE_FOLDER;
    if ((is_path || o->kind == MR_VALUE_TEXT || o->kind == MR_VALUE_LIST) &&
        (type != json_type_string || strlen(*text) != (size_t)json_object_get_string_len(value)))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s takes a string: text between quotation marks", key);
    if (is_path && strpbrk(*text, "\b\f\n\r\t")) /* as from "D:\new" */
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "a backslash in %s must be doubled", key);
    return is_path ? resolve_path(r, o, text, error) : MORAINE_OK;
}

static bool is_configurable(const mr_option *o) {
    return o->offset != offsetof(mr_settings, config) && o->offset != offsetof(mr_settings, help);
}

static moraine_status find_option(const reader *r, const char *key, const mr_option **found,
                                  moraine_error *error) {
    char flag[64];
    snprintf(flag, sizeof flag, "--%s", key);
    for (char *c = flag; (c = strchr(c, '_'));)
        *c = '-';
    const mr_option *o = *found = mr_option_find(mr_text_of(flag));
    if (o && !is_configurable(o))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s goes on the command line only", key);
    if (o && r->section && !(o->commands & r->section->id))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s is not an option of %s", key, r->section->name);
    if (o)
        return MORAINE_OK;

    const mr_compat_flag *compat = mr_compat_find(flag, r->command);
    mr_suggestion suggestion = {.typed = mr_text_of(key),
                                .best = compat && compat->option ? compat->option + 2 : NULL};
    for (o = mr_options; o < mr_options_end; o++)
        if (is_configurable(o))
            mr_suggestion_consider(&suggestion, o->name + 2);
    for (const mr_command *command = mr_commands; command->name && !r->section; command++)
        mr_suggestion_consider(&suggestion, command->name);
    mr_suggestion_consider(&suggestion, "version");
    return mr_fail(error, MORAINE_ERROR_ARGUMENT, "unknown key '%s'%s", key, mr_suggestion_text(&suggestion));
}

static moraine_status set(const reader *r, const mr_option *o, const char *key, json_object *value,
                          mr_settings *settings, moraine_error *error) {
    const char *text;
    MR_TRY(value_as_text(r, o, key, value, &text, error));
    return mr_option_set(o, key, text, settings, error);
}

static moraine_status read_option(const reader *r, const char *key, json_object *value,
                                  moraine_error *error) {
    const mr_option *o;
    MR_TRY(find_option(r, key, &o, error));
    if (!value)
        return MORAINE_OK;
    mr_settings unused;
    bool applies =
        o->commands & (r->section ? r->section->id : ~0U) & r->command && !mr_option_is_given(o, r->given);
    r->config->given.options[o - mr_options] |= applies;
    mr_settings *settings = applies ? r->settings : &unused;
    if (o->kind == MR_VALUE_FLAG) {
        if (!json_object_is_type(value, json_type_boolean))
            return mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s takes true or false", key);
        *(bool *)((char *)settings + o->offset) = json_object_get_boolean(value);
        return MORAINE_OK;
    }
    if (mr_option_repeats(o)) /* a command's section replaces the top level's */
        *(mr_repeated *)((char *)settings + o->offset) = (mr_repeated){0};
    if (!mr_option_repeats(o) || !json_object_is_type(value, json_type_array))
        return set(r, o, key, value, settings, error);
    for (size_t i = 0; i < json_object_array_length(value); i++)
        MR_TRY(set(r, o, key, json_object_array_get_idx(value, i), settings, error));
    return MORAINE_OK;
}

static moraine_status refuse_at(const reader *r, const char *key, const char *cause, moraine_error *error) {
    const mr_json_file *file = &r->config->file;
    size_t line = mr_json_file_line(file, r->section ? r->section->name : NULL, key);
    return line ? mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s, line %zu: %s", file->name, line, cause)
                : mr_fail(error, MORAINE_ERROR_ARGUMENT, "%s: %s", file->name, cause);
}

static moraine_status read_options(const reader *r, json_object *object, moraine_error *error) {
    json_object_object_foreach(object, key, value) {
        moraine_error cause;
        if (!r->section && (!strcmp(key, "version") || mr_command_find(key)))
            continue;
        if (read_option(r, key, value, &cause) != MORAINE_OK)
            return refuse_at(r, key, cause.message, error);
    }
    return MORAINE_OK;
}

static moraine_status read_sections(const reader *top, json_object *root, moraine_error *error) {
    for (const mr_command *command = mr_commands; command->name; command++) {
        json_object *object = json_object_object_get(root, command->name);
        reader r = *top;
        r.section = command;
        if (object && !json_object_is_type(object, json_type_object))
            return refuse_at(top, r.section->name, "a command's options go between { and }", error);
        if (object)
            MR_TRY(read_options(&r, object, error));
    }
    return MORAINE_OK;
}

moraine_status mr_config_apply(mr_config *config, mr_command_id command, const mr_given *given,
                               mr_settings *settings, moraine_error *error) {
    config->given = *given;
    const char *path = settings->config ? settings->config : mr_user_path(MR_USER_CONFIG);
    if (settings->config ? !strcmp(path, "off") : !path || !mr_path_exists(path))
        return MORAINE_OK;
    MR_TRY(mr_json_file_read(path, &config->file, error));
    config->strings = json_object_new_array();
    if (!config->strings)
        return mr_fail_memory(error, "the config");

    if (command & MR_CLIENT_COMMANDS)
        command |= MR_COMMAND_SERVE;
    const reader r = {config, path, command, given, settings, NULL};
    json_object *root = config->file.root, *version = json_object_object_get(root, "version");
    if (version && json_object_get_double(version) != VERSION)
        return refuse_at(&r, "version", "this Moraine reads only version 1: upgrade it, or correct the file",
                         error);
    MR_TRY(read_options(&r, root, error));
    return read_sections(&r, root, error);
}

void mr_config_free(mr_config *config) {
    mr_json_file_free(&config->file);
    json_object_put(config->strings);
    config->strings = NULL;
}
