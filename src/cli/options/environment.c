/* Each LLAMA_ARG_* variable is treated as its flag in compat_flags.c, and refused if it has none. */
#include "cli/options/environment.h"

#include "cli/io/console.h"
#include "cli/options/arguments.h"
#include "cli/options/compat_flags.h"

#include <ctype.h>
#include <stdlib.h>
#include <unistd.h>

#define PREFIX "LLAMA_ARG_"

typedef struct flag_name {
    char text[128];
} flag_name;

/* The flag that the table gives for a variable, or else its name in lower case and with dashes. */
static flag_name flag_of(const char *name, mr_command_id command) {
    flag_name flag;
    snprintf(flag.text, sizeof flag.text, "$%s", name);
    const mr_compat_flag *row = mr_compat_find(flag.text, command);
    if (row)
        snprintf(flag.text, sizeof flag.text, "%.*s", (int)strcspn(row->names, " "), row->names);
    else
        snprintf(flag.text, sizeof flag.text, "--%s",
                 strcmp(name, "ROPE_SCALING_TYPE") ? name : "rope-scaling");
    for (char *letter = flag.text; *letter; letter++)
        *letter = (char)(*letter == '_' ? '-' : tolower((unsigned char)*letter));
    return flag;
}

/* A switch is turned off by its value, or by any value of the variable with NO_ before its name. */
static moraine_status apply_variable(mr_env_variable setting, const char *name, mr_command_id command,
                                     const mr_given *given, mr_settings *settings, moraine_error *error) {
    const bool negated = !strncmp(name, "NO_", 3) && strcmp(name, "NO_HOST") != 0;
    const flag_name flag = flag_of(name + (negated ? 3 : 0), command);
    const mr_compat_flag *row = mr_compat_find(flag.text, command);
    const mr_option *o = mr_option_find(mr_text_of(flag.text));
    const bool is_switch = o ? o->kind == MR_VALUE_FLAG : row && (!row->pattern || !*row->pattern);
    if ((!row && !o) || (negated && !is_switch))
        return mr_fail(
            error, MORAINE_ERROR_ARGUMENT,
            "$%s may change the output or who can access it, and Moraine cannot honour it: unset it",
            setting.name);
    if (row && row->is_servers && command != MR_COMMAND_SERVE)
        return MORAINE_OK;
    if (row && row->names_model && settings->model) {
        mr_console_note("moraine: $%s: ignored; the model is named already", setting.name);
        return MORAINE_OK;
    }
    setting.flag = flag.text;
    flag_name opposite;
    if (is_switch && (negated || mr_compat_matches(MR_COMPAT_OFF, setting.value))) {
        snprintf(opposite.text, sizeof opposite.text, "--no-%.100s", flag.text + 2);
        if (!mr_compat_find(opposite.text, command))
            return MORAINE_OK;
        setting.flag = opposite.text;
    } else if (is_switch && !mr_compat_matches(MR_COMPAT_ON, setting.value)) {
        return mr_fail(error, MORAINE_ERROR_ARGUMENT, "$%s takes on or off, not '%s'", setting.name,
                       setting.value);
    }
    if (is_switch)
        setting.value = "";
    return mr_arguments_take_variable(command, &setting, given, settings, error);
}

static moraine_status apply_llama_variables(mr_command_id command, const mr_given *given,
                                            mr_settings *settings, moraine_error *error) {
    for (char **entry = environ; *entry; entry++) {
        const char *equals = strchr(*entry, '=');
        if (strncmp(*entry, PREFIX, strlen(PREFIX)) != 0 || !equals || !equals[1])
            continue;
        char name[96];
        snprintf(name, sizeof name, "%.*s", (int)(equals - *entry), *entry);
        MR_TRY(apply_variable((mr_env_variable){.name = name, .value = equals + 1}, name + strlen(PREFIX),
                              command, given, settings, error));
    }
    return MORAINE_OK;
}

static const char *value_of(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static moraine_status apply_api_key(mr_command_id command, mr_settings *settings, moraine_error *error) {
    const mr_option *o = mr_option_find(mr_text_of("--api-key"));
    const char *ours = value_of("MORAINE_API_KEY"), *theirs = value_of("LLAMA_API_KEY");
    if (!(command & (MR_COMMAND_SERVE | MR_CLIENT_COMMANDS)) && !settings->url)
        return MORAINE_OK;
    if (settings->no_api_key) {
        if (settings->api_key || ours || theirs)
            mr_console_note("moraine: a key is set, but with --no-api-key nobody is asked for it");
        return MORAINE_OK;
    }
    if (!settings->api_key && ours)
        MR_TRY(mr_option_set(o, "$MORAINE_API_KEY", ours, settings, error));
    if (settings->api_key && theirs && strcmp(settings->api_key, theirs) != 0)
        mr_console_note("moraine: $LLAMA_API_KEY: ignored; another key takes precedence");
    if (settings->api_key || !theirs)
        return MORAINE_OK;
    theirs += strspn(theirs, ",");
    if (!*theirs || *theirs == '"' || strstr(theirs, ",\""))
        return mr_fail(error, MORAINE_ERROR_ARGUMENT,
                       "$LLAMA_API_KEY must list keys with commas between them, and without quotation marks. "
                       "For a key that has either, use $MORAINE_API_KEY");
    settings->api_key_is_list = true;
    if (settings->url) { /* a client sends one */
        static char first[1024];
        if (strcspn(theirs, ",") >= sizeof first)
            return mr_fail(error, MORAINE_ERROR_ARGUMENT, "$LLAMA_API_KEY is too long: use $MORAINE_API_KEY");
        snprintf(first, sizeof first, "%.*s", (int)strcspn(theirs, ","), theirs);
        theirs = first;
    }
    return mr_option_set(o, "$LLAMA_API_KEY", theirs, settings, error);
}

/* A client needs only the two that say where the server listens. */
static moraine_status apply_address(mr_settings *settings, moraine_error *error) {
    const char *host = value_of(PREFIX "HOST"), *port = value_of(PREFIX "PORT");
    if (host && !settings->host)
        MR_TRY(mr_option_set(mr_option_find(mr_text_of("--host")), "$" PREFIX "HOST", host, settings, error));
    if (port && !settings->port.given)
        MR_TRY(mr_option_set(mr_option_find(mr_text_of("--port")), "$" PREFIX "PORT", port, settings, error));
    return MORAINE_OK;
}

moraine_status mr_environment_apply(mr_command_id command, const mr_given *given, mr_settings *settings,
                                    moraine_error *error) {
    if (command & MR_LOADING_COMMANDS && command != MR_COMMAND_DOCTOR && !settings->url)
        MR_TRY(apply_llama_variables(command, given, settings, error));
    else if (command & MR_CLIENT_COMMANDS)
        MR_TRY(apply_address(settings, error));
    return apply_api_key(command, settings, error);
}
